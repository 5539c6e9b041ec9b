"""The routes of a speech recogniser: /predict, and the OpenAI API's /v1/audio/transcriptions."""

import io
import threading
import time
from dataclasses import replace
from typing import IO, Any

from fastapi import FastAPI, Request
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import UploadFile
from starlette.responses import PlainTextResponse, Response

from trainkit.base.extras import import_extra
from trainkit.serving.openai.schemas import RequestError
from trainkit.serving.predict import request_inputs
from trainkit.tasks.transcribe import Transcriber
from trainkit.web.app import reply

ROUTE = "/v1/audio/transcriptions"
RESPONSE_FORMATS = ("json", "text", "verbose_json")
_UNSUPPORTED = ("prompt", "timestamp_granularities[]", "include[]")


def add_transcriptions(app: FastAPI, transcriber: Transcriber) -> None:
    import_extra("python_multipart", "speech", "Serving a speech recogniser")
    one_at_a_time = threading.Lock()
    model_object = {"id": transcriber.name, "object": "model", "created": int(time.time()), "owned_by": "trainkit"}

    def transcribed(file: IO[bytes], name: str, language: str | None = None) -> dict[str, Any]:
        processor = replace(transcriber.processor, given_language=language or transcriber.processor.given_language)
        with one_at_a_time:
            samples = processor.samples(file, name)
            (text,) = transcriber.transcribe([samples], processor)
        return {"text": text, "language": processor.language, "duration": round(len(samples) / processor.rate, 3)}

    @app.post("/predict")
    async def predict(request: Request) -> Response:
        files = request_inputs(await request.body(), "audio file")
        found = [await run_in_threadpool(transcribed, file, f"input {n}") for n, file in enumerate(files)]
        predictions = [{"text": one["text"]} for one in found]
        origin = {"model": transcriber.name, "step": transcriber.info["step"]}
        return reply({**origin, "predictions": predictions, "warnings": []})

    @app.get("/v1/models")
    async def models() -> Response:
        return reply({"object": "list", "data": [model_object]})

    @app.post(ROUTE)
    async def transcribe(request: Request) -> Response:
        """It takes any `model`, since many clients can only send `whisper-1`."""
        async with request.form(max_files=1) as form:
            if not isinstance(upload := form.get("file"), UploadFile):
                raise RequestError("The body should be multipart/form-data, with the audio as `file`.", "file")
            content, name = await upload.read(), repr(upload.filename or "The file")[:200]
            fields = {key: value for key, value in form.items() if isinstance(value, str) and value}
        if (response_format := fields.get("response_format", "json")) not in RESPONSE_FORMATS:
            raise RequestError(f"response_format should be one of {', '.join(RESPONSE_FORMATS)}.", "response_format")
        unsupported = [key for key in _UNSUPPORTED if key in fields]
        if unsupported := unsupported + (["stream"] if fields.get("stream", "").lower() == "true" else []):
            raise RequestError(f"This server does not support {unsupported[0]}. Leave it out.", unsupported[0])
        found = await run_in_threadpool(transcribed, io.BytesIO(content), name, fields.get("language"))
        if response_format == "text":
            return PlainTextResponse(found["text"] + "\n")
        return reply(found | {"task": "transcribe"} if response_format == "verbose_json" else {"text": found["text"]})
