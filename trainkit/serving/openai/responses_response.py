"""The response of /v1/responses: a list of items, which a stream builds event by event."""

import itertools
import json
import secrets
import time
from collections.abc import AsyncIterator, Iterator

from trainkit.base.errors import InputError, TrainkitError, explain
from trainkit.serving.openai.generated_response import GeneratedResponse, Generation
from trainkit.serving.openai.responses_request import ResponsesRequest
from trainkit.serving.openai.tool_calls import Json

_PART_TYPES = {"message": "output_text", "reasoning": "reasoning_text"}  # by the type of their item


class ResponsesResponse(GeneratedResponse):
    def __init__(self, request: ResponsesRequest, generation: Generation) -> None:
        super().__init__(generation, bool(request.stream))
        [self._choice] = generation.choices
        self._numbers = itertools.count()
        self._output: list[Json] = []
        sampling = self._choice.reply.settings.sampling
        self._response: Json = {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": generation.model.name,
            "status": "in_progress",
            "output": self._output,
            **dict.fromkeys(["error", "incomplete_details", "usage", "previous_response_id"]),
            **request.model_dump(include={"instructions", "max_output_tokens", "metadata", "reasoning"}),
            "text": {"format": (request.text and request.text.format) or {"type": "text"}},
            "tools": request.tools or [],
            "tool_choice": request.tool_choice or "auto",
            "parallel_tool_calls": (request.model_extra or {}).get("parallel_tool_calls") is not False,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "store": False,
        }

    async def whole(self) -> Json:
        async for _ in self.events():
            pass
        return self._response

    async def events(self) -> AsyncIterator[str]:
        yield self._event("created", response=self._response)
        yield self._event("in_progress", response=self._response)
        logprobs: list[Json] = []  # of tokens whose text is still held back
        async for text, scores, reasoning in self._choice.deltas(self.generation.engine):
            logprobs += self._choice.chat_logprobs(scores)
            for event in [*self._extend("reasoning", reasoning, []), *self._extend("message", text, logprobs)]:
                yield event
            if text or reasoning:
                logprobs = []
        for event in self._ending():
            yield event

    def error_event(self, error: TrainkitError) -> str:
        code = "invalid_prompt" if isinstance(error, InputError) else "server_error"
        self._response |= {"status": "failed", "error": {"code": code, "message": explain(error)}}
        return self._event("failed", response=self._response)

    def _extend(self, kind: str, text: str, logprobs: list[Json]) -> Iterator[str]:
        if not text:
            return
        if not self._output or self._output[-1]["type"] != kind:
            yield from self._close("completed")
            yield from self._open(kind)
        part = self._output[-1]["content"][0]
        part["text"] += text
        part.get("logprobs", []).extend(logprobs)
        yield self._part_event(f"{part['type']}.delta", delta=text, logprobs=logprobs)

    def _open(self, kind: str) -> Iterator[str]:
        is_message = kind == "message"
        item: Json = {"id": _new_id("msg" if is_message else "rs"), "type": kind, "content": []}
        own_fields: Json = {"role": "assistant"} if is_message else {"summary": []}
        yield self._add_item(item | own_fields)
        part = {"type": _PART_TYPES[kind], "text": "", **({"annotations": [], "logprobs": []} if is_message else {})}
        item["content"].append(part)
        yield self._part_event("content_part.added", part=part)

    def _close(self, status: str) -> Iterator[str]:
        for item in self._output[-1:]:
            for part in item.get("content", []):
                yield self._part_event(f"{part['type']}.done", text=part["text"], logprobs=part.get("logprobs", []))
                yield self._part_event("content_part.done", part=part)
            item["status"] = status
            yield self._event("output_item.done", output_index=len(self._output) - 1, item=item)

    def _ending(self) -> Iterator[str]:
        status = "incomplete" if self._choice.finish_reason == "length" else "completed"
        if not self._output and not self._choice.calls:
            yield from self._open("message")
        yield from self._close(status)
        for call in self._choice.calls:
            name = call["function"]["name"]
            arguments = call["function"]["arguments"]
            item = {"id": _new_id("fc"), "type": "function_call", "call_id": call["id"], "name": name, "arguments": ""}
            yield self._add_item(item)
            self._output[-1]["arguments"] = arguments
            yield self._item_event("function_call_arguments.delta", delta=arguments)
            yield self._item_event("function_call_arguments.done", name=name, arguments=arguments)
            yield from self._close("completed")
        details = {"reason": "max_output_tokens"} if status == "incomplete" else None
        self._response |= {"status": status, "incomplete_details": details, "usage": self._usage()}
        yield self._event(status, response=self._response)

    def _usage(self) -> Json:
        reply = self._choice.reply
        return {
            "input_tokens": len(reply.prompt),
            "input_tokens_details": {"cached_tokens": reply.cached, "cache_write_tokens": 0},
            "output_tokens": len(reply.tokens),
            "output_tokens_details": {"reasoning_tokens": self._choice.reasoning_tokens},
            "total_tokens": len(reply.prompt) + len(reply.tokens),
        }

    def _add_item(self, item: Json) -> str:
        self._output.append(item | {"status": "in_progress"})
        return self._event("output_item.added", output_index=len(self._output) - 1, item=self._output[-1])

    def _part_event(self, kind: str, **fields: object) -> str:
        return self._item_event(kind, content_index=0, **fields)

    def _item_event(self, kind: str, **fields: object) -> str:
        """Of the last item."""
        return self._event(kind, item_id=self._output[-1]["id"], output_index=len(self._output) - 1, **fields)

    def _event(self, kind: str, **fields: object) -> str:
        data = {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}
        return f"event: response.{kind}\ndata: {json.dumps(data)}"


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"
