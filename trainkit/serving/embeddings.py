"""A served embedding model: the OpenAI API's /v1/embeddings, and /predict, which also ranks documents."""

import base64
import threading
from typing import Any

import torch.nn.functional as F
from fastapi import FastAPI, Request
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response
from torch import Tensor

from trainkit.base.errors import InputError
from trainkit.base.files import json_object
from trainkit.data.io.json_files import checked_text
from trainkit.serving.openai.errors import RequestError
from trainkit.serving.openai.routes import add_model_list
from trainkit.serving.predict import request_texts
from trainkit.serving.served_model import ServedModel
from trainkit.tasks.embedder import INPUT_TYPES, Embedder
from trainkit.web.app import reply

MAX_INPUTS = 2048  # as in the OpenAI API


class ServedEmbedder(ServedModel):
    api_path = "/v1"

    def __init__(self, embedder: Embedder) -> None:
        self.name = embedder.name
        self._embedder = embedder
        self._width = embedder.config.model.width
        self._lock = threading.Lock()

    def add_routes(self, app: FastAPI) -> None:
        add_model_list(app, [self.name])

        @app.post("/v1/embeddings")
        async def embeddings(request: Request) -> Response:
            """It takes any `model`, since many clients have a fixed name."""
            return await run_in_threadpool(self._embeddings, await request.body())

        @app.post("/predict")
        async def predict(request: Request) -> Response:
            return await run_in_threadpool(self._predict, await request.body())

    def describe(self) -> dict[str, Any]:
        embedding = {"dimensions": self._width, "tokens": self._embedder.tokenizer.context}
        return {"name": self.name, "step": self._embedder.info["step"], "embedding": embedding}

    def _embeddings(self, body: bytes) -> Response:
        options = json_object(body, "The body")
        given = options.get("input")
        form = options.get("encoding_format") or "float"
        if form not in ("float", "base64"):
            raise RequestError("encoding_format should be float or base64.", "encoding_format")
        if options.get("dimensions") not in (None, self._width):
            raise RequestError(f"This model's vectors have {self._width} dimensions. Leave that out.", "dimensions")
        texts = _checked_texts([given] if isinstance(given, str) else given, "input")
        vectors, tokens = self._vectors(texts, "input", options.get("input_type"), options)
        rows = vectors.numpy().astype("<f4")
        values = rows.tolist() if form == "float" else [base64.b64encode(row.tobytes()).decode() for row in rows]
        data = [{"object": "embedding", "index": index, "embedding": value} for index, value in enumerate(values)]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return reply({"object": "list", "data": data, "model": self.name, "usage": usage})

    def _predict(self, body: bytes) -> Response:
        """With `documents`, the inputs are queries, and each gets all of them in order of their cosine."""
        texts, options = request_texts(body)
        if "documents" in options:
            documents = _checked_texts(options["documents"], "documents")
            queries = F.normalize(self._vectors(texts, "inputs", "query", options)[0], dim=1)
            corpus = F.normalize(self._vectors(documents, "documents", "document", options)[0], dim=1)
            scores, indices = (queries @ corpus.T).sort(descending=True, stable=True)
            predictions: list[dict[str, Any]] = [
                {"hits": [{"index": index, "score": score} for score, index in zip(*own, strict=True)]}
                for own in zip(scores.tolist(), indices.tolist(), strict=True)
            ]
        else:
            vectors, _ = self._vectors(texts, "inputs", options.get("input_type"), options)
            predictions = [{"embedding": vector} for vector in vectors.tolist()]
        step = self._embedder.info["step"]
        return reply({"model": self.name, "step": step, "predictions": predictions, "warnings": []})

    def _vectors(self, texts: list[str], field: str, input_type: Any, options: dict[str, Any]) -> tuple[Tensor, int]:
        """With the number of tokens."""
        if input_type not in (None, *INPUT_TYPES):
            raise RequestError("input_type should be query or document.", "input_type")
        tokenizer = self._embedder.tokenizer
        with self._lock:
            ids, cut = tokenizer.with_cuts(texts, input_type)
            if cut and options.get("truncate") is not True:
                raise RequestError(
                    f"Text {cut[0] + 1} of `{field}` is longer than the model's {tokenizer.context:,} tokens. "
                    'Split it, or send "truncate": true to embed only its start.',
                    field,
                    "context_length_exceeded",
                )
            vectors = self._embedder.vectors_of(ids)
        if not vectors.isfinite().all():
            raise InputError("The model's output on these inputs is not finite.")
        return vectors, sum(map(len, ids))


def _checked_texts(given: Any, field: str) -> list[str]:
    if not isinstance(given, list) or not 0 < len(given) <= MAX_INPUTS:
        raise RequestError(f"`{field}` should be a list of 1 to {MAX_INPUTS:,} texts.", field)
    if isinstance(given[0], int | list):
        raise RequestError(
            f"`{field}` holds token ids, which belong to another tokenizer. Send texts. "
            "In LangChain, set check_embedding_ctx_length=False.",
            field,
        )
    return [checked_text(text, field, f"Text {number}") for number, text in enumerate(given, start=1)]
