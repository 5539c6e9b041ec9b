"""A served language model: the OpenAI API over the inference engine."""

from typing import Any

from fastapi import FastAPI

from trainkit.serving.cluster.balancer import Balancer
from trainkit.serving.engine import AsyncEngine
from trainkit.serving.openai.routes import CompletionService, add_completions
from trainkit.serving.openai.schemas import ModelInfo
from trainkit.serving.served_model import ServedModel


class ServedLanguageModel(ServedModel):
    api_path = "/v1"

    def __init__(
        self, info: ModelInfo, engine: AsyncEngine, max_requests: int, balancer: Balancer | None = None
    ) -> None:
        self.name = info.name
        self.balancer = balancer
        self._service = CompletionService(info, engine, max_requests)

    def add_routes(self, app: FastAPI) -> None:
        add_completions(app, self._service)

    def describe(self) -> dict[str, Any]:
        info = self._service.model
        description = {"name": self.name, "context": info.context, "has_chat": info.prompting.chat_template is not None}
        if self.balancer:
            description |= {"layers": self.balancer.model.sizes.layers, "dtype": self.balancer.model.spec.dtype}
        return description

    def activity(self) -> dict[str, int]:
        return {"running": len(self._service.engine.scheduler.running), "open": self._service.open_requests}
