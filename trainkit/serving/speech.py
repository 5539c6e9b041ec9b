"""A served speech recogniser: /predict, and the OpenAI API's /v1/audio/transcriptions."""

import threading
from dataclasses import replace
from typing import IO, Any

from fastapi import FastAPI, Request
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import UploadFile
from starlette.responses import PlainTextResponse, Response

from trainkit.base.extras import import_extra
from trainkit.serving.openai.errors import RequestError
from trainkit.serving.openai.routes import add_model_list
from trainkit.serving.predict import request_inputs
from trainkit.serving.served_model import ServedModel
from trainkit.tasks.speech.subtitles import subtitles
from trainkit.tasks.speech.transcribe import Transcriber
from trainkit.web.app import reply

ROUTE = "/v1/audio/transcriptions"
RESPONSE_FORMATS = ("json", "text", "verbose_json", "srt", "vtt")
MAX_UPLOAD = 8 << 30  # bytes
_GRANULARITIES = "timestamp_granularities[]"
_UNSUPPORTED = ("prompt", "include[]")


class ServedTranscriber(ServedModel):
    api_path = "/v1"

    def __init__(self, transcriber: Transcriber) -> None:
        self.name = transcriber.name
        self._transcriber = transcriber
        self._lock = threading.Lock()

    def add_routes(self, app: FastAPI) -> None:
        import_extra("python_multipart", "speech", "Serving a speech recogniser")
        add_model_list(app, [self.name])

        @app.post("/predict")
        async def predict(request: Request) -> Response:
            predictions = []
            for number, file in enumerate(request_inputs(await request.body(), "audio file")[0]):
                predictions.append(await run_in_threadpool(self._transcribe, file, f"input {number}"))
            step = self._transcriber.info["step"]
            return reply({"model": self.name, "step": step, "predictions": predictions, "warnings": []})

        @app.post(ROUTE)
        async def transcribe(request: Request) -> Response:
            """It takes any `model`, since many clients can only send `whisper-1`."""
            async with request.form(max_files=1) as form:  # a large file is spooled to the disk
                upload = form.get("file")
                if not isinstance(upload, UploadFile):
                    raise RequestError("The body should be multipart/form-data, with the audio as `file`.", "file")
                name = repr(upload.filename or "The file")[:200]
                fields = {key: value for key, value in form.items() if isinstance(value, str) and value}
                granularities = list(map(str, form.getlist(_GRANULARITIES))) or ["segment"]
                _check_fields(fields, granularities)
                transcript = await run_in_threadpool(self._transcribe, upload.file, name, fields.get("language"))
            return _response(transcript, fields.get("response_format", "json"), granularities)

    def describe(self) -> dict[str, Any]:
        audio = {"language": self._transcriber.processor.language}
        return {"name": self.name, "step": self._transcriber.info["step"], "audio": audio}

    def _transcribe(self, file: IO[bytes], name: str, language: str | None = None) -> dict[str, Any]:
        """Requests take turns batch by batch, so a long recording does not hold up a short one."""
        [transcript] = replace(self._transcriber.listener(language), lock=self._lock).transcripts([(file, name)])
        return transcript.to_dict()


def _response(transcript: dict[str, Any], form: str, granularities: list[str]) -> Response:
    if form == "json":
        return reply({"text": transcript["text"]})
    if form != "verbose_json":
        return PlainTextResponse(
            transcript["text"] + "\n" if form == "text" else subtitles(transcript["segments"], form)
        )
    segments = [{"id": number, **segment} for number, segment in enumerate(transcript["segments"])]
    timed = {"segment": segments, "word": transcript["words"]}
    whole = {key: transcript[key] for key in ("text", "language", "duration")}
    return reply({"task": "transcribe", **whole, **{f"{name}s": timed[name] for name in granularities}})


def _check_fields(fields: dict[str, str], granularities: list[str]) -> None:
    if not set(granularities) <= {"segment", "word"}:
        raise RequestError("timestamp_granularities may hold `segment` and `word`.", "timestamp_granularities")
    if fields.get("response_format", "json") not in RESPONSE_FORMATS:
        raise RequestError(f"response_format should be one of {', '.join(RESPONSE_FORMATS)}.", "response_format")
    unsupported = [key for key in _UNSUPPORTED if key in fields]
    if fields.get("stream", "").lower() == "true":
        unsupported.append("stream")
    if unsupported:
        raise RequestError(f"This server does not support {unsupported[0]}. Leave it out.", unsupported[0])
