"""The protocol's signatures and refusals."""

import hashlib
import hmac
import json
from typing import Any

from trainkit.base.errors import TrainkitError

# Environment variables.
SECRET = "TRAINKIT_SECRET"
ADMIN_KEY = "TRAINKIT_ADMIN_KEY"


class Refusal(TrainkitError):
    """A request that the coordinator turns down, with its HTTP status."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(text)
        self.status = status


def sign(secret: str, value: Any) -> str:
    text = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return hmac.new(secret.encode(), text.encode(), hashlib.sha256).hexdigest()


def signed(secret: str, name: str, value: dict[str, Any]) -> dict[str, Any]:
    return {name: value, "sig": sign(secret, value)}
