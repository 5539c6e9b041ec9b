"""What a head asks of the model that it serves."""

from abc import ABC, abstractmethod
from typing import Any

from fastapi import FastAPI

from trainkit.serving.cluster.balancer import Balancer


class ServedModel(ABC):
    name: str
    api_path: str  # printed at the start, as the address to give to a client
    balancer: Balancer | None = None  # None unless workers can hold its layers

    @abstractmethod
    def add_routes(self, app: FastAPI) -> None:
        """An API key opens only those that `access.py` lists."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """What the page needs for its chat or its form. Anyone with an API key can read it."""

    def activity(self) -> dict[str, int]:
        """For the page: how many replies are running, and how many requests are running or waiting."""
        return {"running": 0, "open": 0}
