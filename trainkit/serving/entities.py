"""A served entity recogniser: /predict."""

import threading
from typing import Any

from fastapi import FastAPI, Request
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response

from trainkit.base.errors import InputError
from trainkit.serving.predict import request_texts
from trainkit.serving.served_model import ServedModel
from trainkit.tasks.entities import EntityRecogniser
from trainkit.web.app import reply

MAX_CHARACTERS = 1_000_000  # in one request


class ServedEntityRecogniser(ServedModel):
    api_path = "/predict"

    def __init__(self, recogniser: EntityRecogniser) -> None:
        self.name = recogniser.name
        self._recogniser = recogniser
        self._lock = threading.Lock()

    def add_routes(self, app: FastAPI) -> None:
        @app.post("/predict")
        async def predict(request: Request) -> Response:
            predictions = await run_in_threadpool(self._predict, await request.body())
            step = self._recogniser.info["step"]
            return reply({"model": self.name, "step": step, "predictions": predictions, "warnings": []})

    def describe(self) -> dict[str, Any]:
        return {"name": self.name, "step": self._recogniser.info["step"], "entities": self._recogniser.labels}

    def _predict(self, body: bytes) -> list[dict[str, Any]]:
        texts, _ = request_texts(body)
        if sum(map(len, texts)) > MAX_CHARACTERS:
            raise InputError(f"A request takes {MAX_CHARACTERS:,} characters at most. Send the texts in parts.")
        with self._lock:
            return [{"entities": prediction["entities"]} for prediction in self._recogniser.predict(texts)]
