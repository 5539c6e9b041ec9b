"""The route of a model that predicts from rows or images."""

import base64
import binascii
import io
import threading
from typing import Any

import torch
from fastapi import FastAPI, Request
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response

from trainkit.base.errors import InputError, suggestion
from trainkit.base.files import json_object
from trainkit.data.csv_text import column_key, tidy
from trainkit.data.single_inputs import encoded
from trainkit.data.tables import Column, category_of
from trainkit.tasks.supervised import Predictor
from trainkit.web.app import reply

MAX_INPUTS = 1000
MAX_WARNINGS = 20
_EXPECTED_BODY = '{"inputs": [...]}, with rows as objects or images in base64; or one image file\'s raw bytes'


def add_predict(app: FastAPI, predictor: Predictor) -> None:
    one_at_a_time, is_table = threading.Lock(), bool(predictor.processor.columns)

    def predicted(body: bytes) -> dict[str, Any]:
        if not is_table and not body.lstrip().startswith(b"{"):
            inputs: Any = [io.BytesIO(body)]
        else:
            request_json = json_object(body, f"The body should be {_EXPECTED_BODY}, and")
            inputs = [request_json["input"]] if "input" in request_json else request_json.get("inputs")
            if not isinstance(inputs, list) or not 0 < len(inputs) <= MAX_INPUTS:
                raise InputError(f"The body should be {_EXPECTED_BODY}, with 1 to {MAX_INPUTS:,} inputs.")
            inputs = inputs if is_table else list(map(_decode_image, inputs))
        with one_at_a_time, torch.no_grad():
            batch = torch.from_numpy(encoded(inputs, [f"input {n}" for n in range(len(inputs))], predictor.processor))
            parts = batch.to(predictor.device).split(predictor.config.train.rows_at_once)
            outputs = torch.cat([predictor.model(part) for part in parts]).cpu()
        if not outputs.isfinite().all():
            raise InputError("The model's output on these inputs is not finite.")
        warnings = unknown_categories(inputs, predictor.processor.columns) if is_table else []
        return {"predictions": predictor.objective.predictions(outputs), "warnings": warnings}

    @app.post("/predict")
    async def predict(request: Request) -> Response:
        found = await run_in_threadpool(predicted, await request.body())
        return reply({"model": predictor.name, "step": predictor.info["step"], **found})


def unknown_categories(rows: list[dict[str, Any]], columns: list[Column]) -> list[str]:
    """A warning for each distinct value that is not among its column's categories."""
    known = {column["name"]: set(column["categories"]) for column in columns if "categories" in column}
    cells = dict.fromkeys(
        (column_key(name), "" if value is None else category_of(tidy(str(value))))
        for row in rows
        for name, value in row.items()
    )
    unknown = [(name, cell) for name, cell in cells if name in known and cell not in known[name]]
    return [
        f"{name} is {repr(cell[:100]) if cell else 'missing'}, which training never saw. "
        f"It counts as none of the categories.{suggestion(cell, known[name])}"
        for name, cell in unknown[:MAX_WARNINGS]
    ]


def _decode_image(given: Any) -> io.BytesIO:
    """Decode base64. Paths are not accepted: a client may not read this machine's files."""
    try:
        return io.BytesIO(base64.b64decode("".join(given.rpartition("base64,")[2].split()), validate=True))
    except (AttributeError, ValueError, binascii.Error):
        raise InputError("An image should be a string: its file in base64, or a data URL.") from None
