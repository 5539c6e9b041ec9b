"""The route of a model that predicts from rows or images."""

import base64
import binascii
import io
import threading
from dataclasses import replace
from typing import Any

import torch
from fastapi import FastAPI, Request
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response

from trainkit.base.errors import InputError
from trainkit.base.files import json_object
from trainkit.data.single_inputs import encoded
from trainkit.data.table.columns import suggesting_only_common
from trainkit.tasks.supervised import Predictor
from trainkit.web.app import reply

MAX_INPUTS = 1000
MAX_WARNINGS = 20


def add_predict(app: FastAPI, predictor: Predictor) -> None:
    one_at_a_time = threading.Lock()
    processor = predictor.processor
    if is_table := bool(processor.columns):
        processor = replace(processor, preprocessing=suggesting_only_common(processor.preprocessing))

    def predicted(body: bytes) -> dict[str, Any]:
        inputs = request_inputs(body, None if is_table else "image")
        places, warnings = [f"input {n}" for n in range(len(inputs))], list[str]()
        with one_at_a_time, torch.no_grad():
            batch = torch.from_numpy(encoded(inputs, places, processor, warnings.append))
            parts = batch.to(predictor.device).split(predictor.config.train.rows_at_once)
            outputs = torch.cat([predictor.model(part) for part in parts]).cpu()
        if not outputs.isfinite().all():
            raise InputError("The model's output on these inputs is not finite.")
        return {"predictions": predictor.objective.predictions(outputs), "warnings": warnings[:MAX_WARNINGS]}

    @app.post("/predict")
    async def predict(request: Request) -> Response:
        found = await run_in_threadpool(predicted, await request.body())
        return reply({"model": predictor.name, "step": predictor.info["step"], **found})


def request_inputs(body: bytes, file_kind: str | None) -> list[Any]:
    """Rows; or files, for a model that takes a `file_kind`."""
    if file_kind and not body.lstrip().startswith(b"{"):
        return [io.BytesIO(body)]
    each = f"each {file_kind} in base64; or one file's raw bytes" if file_kind else "rows as objects"
    expected = f'The body should be {{"inputs": [...]}}, with {each}'
    request_json = json_object(body, f"{expected}, and")
    inputs = [request_json["input"]] if "input" in request_json else request_json.get("inputs")
    if not isinstance(inputs, list) or not 0 < len(inputs) <= MAX_INPUTS:
        raise InputError(f"{expected}. Give 1 to {MAX_INPUTS:,} inputs.")
    return [_decode_file(given, file_kind) for given in inputs] if file_kind else inputs


def _decode_file(given: Any, file_kind: str) -> io.BytesIO:
    """Decode base64. Paths are not accepted: a client may not read this machine's files."""
    try:
        return io.BytesIO(base64.b64decode("".join(given.rpartition("base64,")[2].split()), validate=True))
    except (AttributeError, ValueError, binascii.Error):
        raise InputError(f"An {file_kind} should be a string: its file in base64, or a data URL.") from None
