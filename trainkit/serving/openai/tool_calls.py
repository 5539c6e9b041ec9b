"""Finding tool calls in a reply. How a model writes one is read from its chat template."""

import ast
import json
import re
import secrets
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from trainkit.base.errors import InputError
from trainkit.data.chat.chat_tokens import ChatPrompter
from trainkit.inference.reply import StopStrings

Json = dict[str, Any]
_ARGUMENTS = ("arguments", "parameters")
_PYTHON_TAG = "<|python_tag|>"  # Llama 3 may write it before a call, though its template does not


@dataclass(frozen=True)
class CallFormat:
    """A call is `opening`, then a JSON object with the tool's name and arguments. It may be the object alone."""

    opening: str = ""
    closing: str = ""
    arguments: str = "arguments"  # the key
    is_in_template: bool = True  # whether the template shows calls at all

    @staticmethod
    def of(prompter: ChatPrompter) -> "CallFormat":
        asked = [{"role": "user", "content": "Hello"}]
        call = {"id": "123456789", "type": "function", "function": {"name": "probe", "arguments": {"a": 1}}}
        try:
            plain = prompter.text([*asked, {"role": "assistant", "content": "\0"}], for_reply=False)
            calling = prompter.text(
                [*asked, {"role": "assistant", "content": "", "tool_calls": [call]}], for_reply=False
            )
        except InputError:
            return CallFormat(is_in_template=False)
        if "probe" not in calling:
            return CallFormat(is_in_template=False)
        before, _, after = plain.partition("\0")
        text = calling.removeprefix(before.rstrip()).removesuffix(after).lstrip()
        found = re.fullmatch(r'(.{0,40}?)\{\s*"name":\s*"probe",\s*"(\w+)":\s*\{.*?\}.*\}(.*)', text, re.DOTALL)
        return CallFormat(found[1], found[3], found[2]) if found and found[2] in _ARGUMENTS else CallFormat()

    def schema(self, functions: list[Json]) -> Json:
        """Of a call to any one of them. Each tool's own `$ref`s are pointed at its new place."""
        calls = []
        for number, function in enumerate(functions):
            parameters = {"type": "object"} | (function.get("parameters") or {"additionalProperties": False})
            parameters.setdefault("additionalProperties", "properties" not in parameters)
            moved = json.dumps(parameters).replace(
                '"$ref": "#', f'"$ref": "#/anyOf/{number}/properties/{self.arguments}'
            )
            fields = {"name": {"const": function["name"]}, self.arguments: json.loads(moved)}
            calls.append({"type": "object", "properties": fields, "required": [*fields], "additionalProperties": False})
        return {"anyOf": calls}


class CallParser:
    """Passes a reply's text on until a call may have begun. The rest is held, and is parsed at the end."""

    def __init__(
        self, call_format: CallFormat, names: Collection[str], most: int | None, is_required: bool = False
    ) -> None:
        self._is_required = is_required  # then a call that was cut short is not shown as text
        self._names = names
        self._most = most
        self._marker = call_format.opening.strip()
        self._closing = call_format.closing.strip()
        self._finder = StopStrings([self._marker, _PYTHON_TAG])
        self._seen = ""
        self._passed = 0  # characters of `_seen`

    def add(self, text: str) -> str:
        self._seen += text
        if self._seen.lstrip()[:1] in ("", "{") or self._finder.has_hit:
            return ""
        passed = self._finder.add(self._seen[self._passed + len(self._finder.held) :])
        self._passed += len(passed)
        return passed

    def finish(self) -> tuple[str, list[Json]]:
        """The rest of the text, and the calls. What is not a call to an offered tool stays text."""
        held = self._seen[self._passed :]
        before, _, tagged = held.partition(_PYTHON_TAG)
        rest = before + _method_call_as_json(tagged)
        text = ""
        calls = []
        while (start := rest.find("{")) >= 0:
            try:
                found, end = json.JSONDecoder().raw_decode(rest, start)
            except (ValueError, RecursionError):
                break
            arguments: Any = next((found[key] for key in _ARGUMENTS if key in found), {})
            name = found.get("name")
            if not (isinstance(name, str) and name in self._names):
                break
            as_text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
            function = {"name": name, "arguments": as_text}
            calls.append({"id": secrets.token_hex(5)[:9], "type": "function", "function": function})
            text += rest[:start].rstrip().removesuffix(self._marker).strip(" \n,;")
            rest = rest[end:].lstrip().removeprefix(self._closing)
        if self._is_required:
            return "", calls[: self._most]
        return (text + rest.strip() if calls else held), calls[: self._most]


def _method_call_as_json(text: str) -> str:
    """Llama 3 calls the tools that it was trained with as `name.call(key="value")`. Other text is left as it is."""
    with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        match ast.parse(text.strip(), mode="eval").body:
            case ast.Call(ast.Attribute(ast.Name(name), "call"), [], keywords):
                arguments = {keyword.arg: ast.literal_eval(keyword.value) for keyword in keywords}
                return json.dumps({"name": name, "arguments": arguments})
    return text
