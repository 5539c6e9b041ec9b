"""An HTTP response that is generated, whole or as server-sent events. A subclass words it for one route."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from trainkit.base.errors import TrainkitError
from trainkit.serving.engine import AsyncEngine
from trainkit.serving.openai.choice import Choice
from trainkit.serving.openai.model_info import ModelInfo
from trainkit.serving.openai.tool_calls import Json
from trainkit.web.app import reply as json_response


@dataclass(frozen=True)
class Generation:
    """A request's replies, which the engine has begun."""

    model: ModelInfo
    engine: AsyncEngine
    choices: list[Choice]
    on_end: Callable[[str], None]  # is told how the request ended


class GeneratedResponse(Response, ABC):
    """If the client disconnects, its replies are cancelled."""

    def __init__(self, generation: Generation, streams: bool) -> None:
        super().__init__()
        self.generation = generation
        self._streams = streams
        self._outcome = "cancelled"

    @abstractmethod
    async def whole(self) -> Json: ...

    @abstractmethod
    def events(self) -> AsyncIterator[str]:
        """Each without the blank line that ends it."""

    @abstractmethod
    def error_event(self, error: TrainkitError) -> str: ...

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def wait_for_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        replies = [choice.reply for choice in self.generation.choices]
        sending = asyncio.create_task(self._stream(send) if self._streams else self._send_whole(scope, receive, send))
        listening = asyncio.create_task(wait_for_disconnect())
        try:
            await asyncio.wait([sending, listening], return_when=asyncio.FIRST_COMPLETED)
        finally:
            self.generation.on_end("failed" if any(reply.error for reply in replies) else self._outcome)
            listening.cancel()
            sending.cancel()
            for reply in replies:
                if not reply.is_done:
                    reply.fail(TrainkitError("The client has gone."))
        if sending.done() and not sending.cancelled():
            sending.result()

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = await self.whole()
        self._outcome = "completed"
        await json_response(body)(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        headers = [(b"content-type", b"text/event-stream"), (b"x-accel-buffering", b"no")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        last = ""
        try:
            async for event in self.events():
                await send({"type": "http.response.body", "body": f"{event}\n\n".encode(), "more_body": True})
            self._outcome = "completed"
        except TrainkitError as error:
            last = f"{self.error_event(error)}\n\n"
        await send({"type": "http.response.body", "body": last.encode()})
