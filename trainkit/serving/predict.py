"""A served model that predicts from rows or images: its route, and its description for the page."""

import base64
import binascii
import copy
import io
import threading
from typing import Any

from fastapi import FastAPI, Request
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response

from trainkit.base.errors import InputError
from trainkit.base.files import json_object
from trainkit.data.io.json_files import checked_text
from trainkit.data.table.table import CellError
from trainkit.serving.openai.errors import RequestError
from trainkit.serving.served_model import ServedModel
from trainkit.tasks.predictor import Predictor
from trainkit.web.app import reply

MAX_INPUTS = 1000
MAX_WARNINGS = 20


class ServedPredictor(ServedModel):
    api_path = "/predict"

    def __init__(self, predictor: Predictor) -> None:
        self.name = predictor.name
        self._predictor = predictor
        self._lock = threading.Lock()

    def add_routes(self, app: FastAPI) -> None:
        @app.post("/predict")
        async def predict(request: Request) -> Response:
            answer = await run_in_threadpool(self._predict, await request.body())
            return reply({"model": self.name, "step": self._predictor.info["step"], **answer})

    def describe(self) -> dict[str, Any]:
        predictor = self._predictor
        outputs = {"labels": predictor.labels or None, "target": predictor.config.data.label}
        outputs["decision"] = predictor.head.decision_rule()
        return {"name": self.name, "step": predictor.info["step"], **outputs, **predictor.preprocessor.form()}

    def _predict(self, body: bytes) -> dict[str, Any]:
        predictor = self._predictor
        inputs, options = request_inputs(body, predictor.preprocessor.file_kind)
        head = copy.copy(predictor.head)
        if options.get("threshold") is not None:
            head.calibration = head.for_export(options["threshold"])
        names = [f"input {number}" for number in range(len(inputs))]
        warnings: list[str] = []
        try:
            with self._lock:
                scores = predictor.scores_of(inputs, names, warnings.append)
        except CellError as error:
            raise RequestError(error.for_a_form, error.key) from None
        return {"predictions": head.predictions(scores), "warnings": warnings[:MAX_WARNINGS]}


def request_inputs(
    body: bytes, file_kind: str | None, each: str = "rows as objects"
) -> tuple[list[Any], dict[str, Any]]:
    """Rows, or files for a model that takes a `file_kind`; and the whole request, if it is JSON."""
    if file_kind and not body.lstrip().startswith(b"{"):
        return [io.BytesIO(body)], {}
    each = f"each {file_kind} in base64; or one file's raw bytes" if file_kind else each
    expected = f'The body should be {{"inputs": [...]}}, with {each}'
    request_json = json_object(body, f"{expected}, and")
    inputs = [request_json["input"]] if "input" in request_json else request_json.get("inputs")
    if not isinstance(inputs, list) or not 0 < len(inputs) <= MAX_INPUTS:
        raise InputError(f"{expected}. Give 1 to {MAX_INPUTS:,} inputs.")
    return [_decode_file(given, file_kind) for given in inputs] if file_kind else inputs, request_json


def request_texts(body: bytes) -> tuple[list[str], dict[str, Any]]:
    """Each input is a text, or an object with a `text`. It also returns the whole request."""
    inputs, options = request_inputs(body, None, "each a text")
    texts: list[Any] = [given.get("text") if isinstance(given, dict) else given for given in inputs]
    for number, text in enumerate(texts):
        checked_text(text, "text", f"Input {number}")  # its result has other line ends, and so other offsets
    return texts, options


def _decode_file(given: Any, file_kind: str) -> io.BytesIO:
    """Decode base64. Paths are not accepted: a client may not read this machine's files."""
    try:
        return io.BytesIO(base64.b64decode("".join(given.rpartition("base64,")[2].split()), validate=True))
    except (AttributeError, ValueError, binascii.Error):
        raise InputError(f"An {file_kind} should be a string: its file in base64, or a data URL.") from None
