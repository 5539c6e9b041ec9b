"""A served language model: the OpenAI API over the inference engine."""

from typing import Any

from fastapi import FastAPI

from trainkit.inference.sampling import model_sampling
from trainkit.serving.cluster.balancer import Balancer
from trainkit.serving.engine import AsyncEngine
from trainkit.serving.openai.model_info import ModelInfo
from trainkit.serving.openai.routes import CompletionService, add_completions
from trainkit.serving.served_model import ServedModel


class ServedLanguageModel(ServedModel):
    api_path = "/v1"

    def __init__(
        self, models: list[ModelInfo], engine: AsyncEngine, max_requests: int, balancer: Balancer | None = None
    ) -> None:
        self.name = ", ".join(model.name for model in models)
        self.balancer = balancer
        self._service = CompletionService(models, engine, max_requests)

    def add_routes(self, app: FastAPI) -> None:
        add_completions(app, self._service)

    def describe(self) -> dict[str, Any]:
        models = [
            {
                "name": model.name,
                "context": model.context,
                "has_chat": model.prompting.chat_template is not None,
                # A model that does not say whether it samples is greedy in transformers, and is so in the chat.
                "chat_temperature": model_sampling(model.prompting.sampling, 0.0).temperature,
                "api_temperature": model_sampling(model.prompting.sampling, 1.0).temperature,
            }
            for model in self._service.models
        ]
        description = {**models[0], "models": models}
        if self.balancer:
            layered = self.balancer.model
            description |= {"layers": layered.sizes.layers, "dtype": layered.weights.quantized or layered.spec.dtype}
        return description

    def activity(self) -> dict[str, int]:
        return {"running": len(self._service.engine.scheduler.running), "open": self._service.open_requests}
