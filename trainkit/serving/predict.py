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

from trainkit.base.errors import InputError
from trainkit.base.files import json_object
from trainkit.data.single_inputs import encoded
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
        places, warnings = [f"input {n}" for n in range(len(inputs))], list[str]()
        with one_at_a_time, torch.no_grad():
            batch = torch.from_numpy(encoded(inputs, places, predictor.processor, warnings.append))
            parts = batch.to(predictor.device).split(predictor.config.train.rows_at_once)
            outputs = torch.cat([predictor.model(part) for part in parts]).cpu()
        if not outputs.isfinite().all():
            raise InputError("The model's output on these inputs is not finite.")
        return {"predictions": predictor.objective.predictions(outputs), "warnings": warnings[:MAX_WARNINGS]}

    @app.post("/predict")
    async def predict(request: Request) -> Response:
        found = await run_in_threadpool(predicted, await request.body())
        return reply({"model": predictor.name, "step": predictor.info["step"], **found})


def _decode_image(given: Any) -> io.BytesIO:
    """Decode base64. Paths are not accepted: a client may not read this machine's files."""
    try:
        return io.BytesIO(base64.b64decode("".join(given.rpartition("base64,")[2].split()), validate=True))
    except (AttributeError, ValueError, binascii.Error):
        raise InputError("An image should be a string: its file in base64, or a data URL.") from None
