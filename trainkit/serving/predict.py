"""A served model that predicts from rows or images: its route, and its description for the page."""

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
from trainkit.data.labelled import Processor
from trainkit.data.single_inputs import encoded
from trainkit.data.table.columns import common_shares, example_value, kind_of, suggesting_only_common
from trainkit.data.table.numbers import unambiguous
from trainkit.data.table.table import column_key
from trainkit.serving.served_model import ServedModel
from trainkit.tasks.supervised import Predictor
from trainkit.web.app import reply

MAX_INPUTS = 1000
MAX_WARNINGS = 20


class ServedPredictor(ServedModel):
    api_path = "/predict"

    def __init__(self, predictor: Predictor) -> None:
        self.name = predictor.name
        self._predictor = predictor
        self._lock = threading.Lock()
        processor = predictor.processor
        if processor.columns:
            processor = replace(processor, preprocessing=suggesting_only_common(processor.preprocessing))
        self._processor = processor  # its messages suggest no rare category, which might identify a row

    def add_routes(self, app: FastAPI) -> None:
        @app.post("/predict")
        async def predict(request: Request) -> Response:
            answer = await run_in_threadpool(self._predict, await request.body())
            return reply({"model": self.name, "step": self._predictor.info["step"], **answer})

    def describe(self) -> dict[str, Any]:
        processor = self._predictor.processor
        return {
            "name": self.name,
            "step": self._predictor.info["step"],
            "labels": processor.labels or None,
            "target": self._predictor.config.data.label,
            "row": {column["name"]: example_value(column) for column in processor.columns} or None,
            "columns": _fields(processor) or None,
            "image": None if processor.columns else processor.preprocessing["shape"],
        }

    def _predict(self, body: bytes) -> dict[str, Any]:
        predictor = self._predictor
        inputs = request_inputs(body, None if self._processor.columns else "image")
        names = [f"input {number}" for number in range(len(inputs))]
        warnings: list[str] = []
        with self._lock, torch.no_grad():
            batch = torch.from_numpy(encoded(inputs, names, self._processor, warnings.append))
            parts = batch.to(predictor.device).split(predictor.config.train.rows_at_once)
            outputs = torch.cat([predictor.model(part) for part in parts]).cpu()
        if not outputs.isfinite().all():
            raise InputError("The model's output on these inputs is not finite.")
        return {"predictions": predictor.objective.predictions(outputs), "warnings": warnings[:MAX_WARNINGS]}


def _fields(processor: Processor) -> list[dict[str, Any]]:
    """The page's form, in the order of the training file. What is typed into it is read as a cell of a file is."""
    by_key = {column["name"]: column for column in processor.columns}
    fields = []
    for name in processor.preprocessing.get("header", by_key):
        column = by_key[column_key(name)]
        example = example_value(column)
        fields.append(
            {
                "name": name,
                "kind": kind_of(column),
                "unit": column.get("unit"),
                "example": example if isinstance(example, str) else unambiguous(example),
                "categories": list(common_shares(column)),
            }
        )
    return fields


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
