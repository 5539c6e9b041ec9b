"""A served speech recogniser: /predict, and the OpenAI API's /v1/audio/transcriptions."""

import io
import threading
from dataclasses import replace
from typing import IO, Any

from fastapi import FastAPI, Request
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import UploadFile
from starlette.responses import PlainTextResponse, Response

from trainkit.base.extras import import_extra
from trainkit.serving.openai.errors import RequestError
from trainkit.serving.openai.routes import model_object
from trainkit.serving.predict import request_inputs
from trainkit.serving.served_model import ServedModel
from trainkit.tasks.transcribe import Transcriber
from trainkit.web.app import reply

ROUTE = "/v1/audio/transcriptions"
RESPONSE_FORMATS = ("json", "text", "verbose_json")
_UNSUPPORTED = ("prompt", "timestamp_granularities[]", "include[]")


class ServedTranscriber(ServedModel):
    api_path = "/v1"

    def __init__(self, transcriber: Transcriber) -> None:
        self.name = transcriber.name
        self._transcriber = transcriber
        self._lock = threading.Lock()

    def add_routes(self, app: FastAPI) -> None:
        import_extra("python_multipart", "speech", "Serving a speech recogniser")
        listed = model_object(self.name)

        @app.post("/predict")
        async def predict(request: Request) -> Response:
            predictions = []
            for number, file in enumerate(request_inputs(await request.body(), "audio file")[0]):
                transcript = await run_in_threadpool(self._transcribe, file, f"input {number}")
                predictions.append({"text": transcript["text"]})
            step = self._transcriber.info["step"]
            return reply({"model": self.name, "step": step, "predictions": predictions, "warnings": []})

        @app.get("/v1/models")
        async def models() -> Response:
            return reply({"object": "list", "data": [listed]})

        @app.post(ROUTE)
        async def transcribe(request: Request) -> Response:
            """It takes any `model`, since many clients can only send `whisper-1`."""
            async with request.form(max_files=1) as form:
                upload = form.get("file")
                if not isinstance(upload, UploadFile):
                    raise RequestError("The body should be multipart/form-data, with the audio as `file`.", "file")
                file = io.BytesIO(await upload.read())
                name = repr(upload.filename or "The file")[:200]
                fields = {key: value for key, value in form.items() if isinstance(value, str) and value}
            _check_fields(fields)
            transcript = await run_in_threadpool(self._transcribe, file, name, fields.get("language"))
            if fields.get("response_format") == "text":
                return PlainTextResponse(transcript["text"] + "\n")
            if fields.get("response_format") == "verbose_json":
                return reply(transcript | {"task": "transcribe"})
            return reply({"text": transcript["text"]})

    def describe(self) -> dict[str, Any]:
        processor = self._transcriber.processor
        audio = {"longest": processor.longest, "language": processor.language}
        return {"name": self.name, "step": self._transcriber.info["step"], "audio": audio}

    def _transcribe(self, file: IO[bytes], name: str, language: str | None = None) -> dict[str, Any]:
        processor = self._transcriber.processor
        processor = replace(processor, given_language=language or processor.given_language)
        with self._lock:
            samples = processor.samples(file, name)
            [text] = self._transcriber.transcribe([samples], processor)
        return {"text": text, "language": processor.language, "duration": round(len(samples) / processor.rate, 3)}


def _check_fields(fields: dict[str, str]) -> None:
    if fields.get("response_format", "json") not in RESPONSE_FORMATS:
        raise RequestError(f"response_format should be one of {', '.join(RESPONSE_FORMATS)}.", "response_format")
    unsupported = [key for key in _UNSUPPORTED if key in fields]
    if fields.get("stream", "").lower() == "true":
        unsupported.append("stream")
    if unsupported:
        raise RequestError(f"This server does not support {unsupported[0]}. Leave it out.", unsupported[0])
