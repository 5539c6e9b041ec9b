"""From a record in any of the usual layouts of instruction data to a list of messages."""

import ast
import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from trainkit.base.console import join_names
from trainkit.base.errors import InputError, suggestion
from trainkit.data.chat.template import Message
from trainkit.data.io.json_files import checked_text
from trainkit.data.io.records import Record

EXAMPLE = '{"messages": [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]}'
ROLES = ("system", "user", "assistant", "tool")
MAX_MESSAGES = 1000  # in one conversation

# The names that a field goes by.
MESSAGES = ("messages", "conversations", "conversation")
PROMPT = ("prompt", "instruction", "question", "input")
REPLY = ("completion", "output", "response", "answer")
_OTHER_ROLES = {
    "human": "user",
    **dict.fromkeys(["gpt", "chatgpt", "bing", "bard", "model", "function_call"], "assistant"),
    **dict.fromkeys(["observation", "function", "ipython"], "tool"),
}
_MASKS = {"weight": 0, "train": 0, "training": 0, "loss": 0, "masked": 1}  # with the value that means "do not train"
_SPEAKER = re.compile(r"(?:\A\s*|\n)(?:### ?)?(Human|User|Assistant|System): ?")  # as in Anthropic's HH-RLHF
_LIST_OF_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")


class Skipped(InputError):
    """A record with nothing to learn from. Its message completes "Skipping 2 records ..."."""


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: Any = None
    untrained: frozenset[int] = frozenset()  # the indices of replies that are only context


def is_conversation(record: Record) -> bool:
    names = set(_lower_case(record))
    return bool(names & set(MESSAGES) or (names & set(PROMPT) and names & set(REPLY)))


def is_pair(record: Record) -> bool:
    return {"chosen", "rejected"} <= set(_lower_case(record))


def has_prompt(record: Record) -> bool:
    return bool(_lower_case(record).keys() & {*MESSAGES, *PROMPT}) or is_pair(record)


def has_known_layout(record: Record) -> bool:
    return is_conversation(record) or is_pair(record)


class RecordReader:
    """It takes fields out of one record. `unused` names those that are left."""

    def __init__(self, record: Record, place: str) -> None:
        self._fields = _lower_case(record)
        self._place = place
        self._names = list(self._fields)

    @property
    def unused(self) -> list[str]:
        return [name for name, value in self._fields.items() if value not in (None, "", [])]

    def conversation(self) -> Conversation:
        if str(self._fields.get("label")).lower() == "false" or str(self._fields.get("weight")) in ("0", "0.0"):
            raise Skipped("marked with label false or weight 0")
        if any(self._fields.get(name) for name in MESSAGES):
            name, given = self._take(MESSAGES)
            if isinstance(given, str) and given.strip().lower() == name:  # of CSV files that were joined
                raise Skipped("with the header's names as cells")
            messages = self._listed(name, given)
            if any(message["role"] == "user" and not message["content"].strip() for message in messages):
                raise Skipped("with an empty prompt")
            return self._finish([], messages)
        if not is_conversation(self._fields):
            if is_pair(self._fields):
                raise InputError(
                    f'{self._place} has "chosen" and "rejected". To train on those, set objective=preference.'
                )
            raise self._unknown_layout(
                "messages, or conversations, or instruction and output, or prompt and completion"
            )
        return self._finish(self._prompt(), self._reply(*self._take(REPLY)))

    def pair(self) -> tuple[Conversation, Conversation]:
        """The chosen and the rejected conversation. What they start with in common is the prompt."""
        if not is_pair(self._fields):
            raise self._unknown_layout("prompt, chosen and rejected")
        given = {name: self._fields.pop(name) for name in ("chosen", "rejected")}
        sides = [self._reply(name, value) for name, value in given.items()]
        are_texts = all(isinstance(value, str) and not _is_listed(value) for value in given.values())
        if are_texts and not self._fields.keys() & {*PROMPT, *MESSAGES}:
            sides = _from_transcripts(sides[0][0]["content"], sides[1][0]["content"]) or sides
        if all(side[0]["role"] != "assistant" for side in sides):  # whole conversations, which repeat any prompt
            self._fields.pop("prompt", None)
            shared = _prompt_length(*sides)
            prompt = sides[0][:shared]
            sides = [side[shared:] for side in sides]
            if any(side[0]["role"] != "assistant" for side in sides):
                raise InputError(f'{self._place}: "chosen" and "rejected" should answer the same prompt, and do not.')
        elif not self._fields.keys() & {*PROMPT, *MESSAGES}:
            raise self._unknown_layout("prompt, chosen and rejected")
        else:
            prompt = self._prompt() if self._fields.keys() & set(PROMPT) else self._listed(*self._take(MESSAGES))
        if sides[0] == sides[1]:
            raise Skipped("with the same reply as chosen and as rejected")
        chosen = self._finish(prompt, sides[0])
        return chosen, _conversation(chosen.messages[: -len(sides[0])], sides[1], chosen.tools, self._place)

    def question(self) -> tuple[Conversation, str | None]:
        """The messages to reply to, and the record's own reply, if it has one."""
        if is_pair(self._fields):
            whole = self.pair()[0]
        elif any(self._fields.get(name) for name in MESSAGES):
            whole = self._finish([], self._listed(*self._take(MESSAGES)))
        elif self._fields.keys() & set(PROMPT):
            prompt = self._prompt()
            name, reply = self._take(REPLY)
            if isinstance(reply, dict | list | bool) and not _has_role(reply):  # an answer that is data, and no message
                reply = json.dumps(reply, ensure_ascii=False)
            whole = self._finish(prompt, self._reply(name, reply))
        else:
            raise self._unknown_layout("prompt, or instruction, or messages")
        *earlier, last = whole.messages
        if last["role"] != "assistant":
            return Conversation(whole.messages, whole.tools), None
        if not earlier:
            raise Skipped("with an empty prompt")
        return Conversation(earlier, whole.tools), last["content"] if last["content"].strip() else None

    def messages(self, given: Any) -> list[Message]:
        return self._listed("messages", given) if isinstance(given, list) else checked_messages(given, self._place)

    def _finish(self, prompt: list[Message], rest: list[Message]) -> Conversation:
        """With the record's system prompt and tools."""
        name, system = self._take(("system", "system_prompt"))
        first = [{"role": "system", "content": checked_text(system, name, self._place)}] if system else []
        if first and (opening := [*prompt, *rest][0])["role"] == "system":  # the messages' own takes precedence
            self._fields[name] = None if opening == first[0] else system
            first = []
        name, tools = self._take(("tools", "functions"))
        return _conversation([*first, *prompt], rest, self._parsed(name, tools) or None, self._place)

    def _prompt(self) -> list[Message]:
        name, prompt = self._take(PROMPT)
        if _is_listed(prompt):
            return self._listed(name, prompt)
        text = self._text(name, prompt)
        if more := self._text(*self._take(("input", "context"))):
            text = f"{text}\n\n{more}" if text.strip() else more
        if not text.strip():
            raise Skipped("with an empty prompt")
        history = self._parsed(*self._take(("history",))) or []
        if not isinstance(history, list) or not all(isinstance(turn, list) and len(turn) == 2 for turn in history):
            raise InputError(f'{self._place}: "history" should be a list of [question, answer] pairs.')
        earlier = [
            {"role": role, "content": said} for turn in history for role, said in zip(ROLES[1:], turn, strict=False)
        ]
        return checked_messages([*earlier, {"role": "user", "content": text}], self._place)

    def _reply(self, name: str, value: Any) -> list[Message]:
        if _is_listed(value) or isinstance(value, dict):
            return self._listed(name, [value] if isinstance(value, dict) else value)
        return [{"role": "assistant", "content": self._text(name, value)}]

    def _listed(self, name: str, value: Any) -> list[Message]:
        messages = self._parsed(name, value)
        if isinstance(messages, list) and all(isinstance(message, dict) for message in messages):
            messages = list(map(self._message, messages))
        return checked_messages(messages, self._place)

    def _message(self, given: Record) -> Record:
        """In OpenAI's form, with a tool call's arguments as an object, which is what chat templates expect."""
        renamed = {"from": "role", "value": "content"}
        message = {renamed.get(name, name): value for name, value in given.items() if value not in (None, [])}
        role = str(message.get("role")).strip().lower()
        message["role"] = _OTHER_ROLES.get(role, message.get("role"))
        single = message.pop("content" if role == "function_call" else "function_call", None)
        if calls := self._parsed("tool_calls", single or message.get("tool_calls")):
            message["tool_calls"] = list(map(self._tool_call, calls if isinstance(calls, list) else [calls]))
        may_be_empty = message["role"] == "assistant" or given.keys() & {"content", "value"}
        return {"content": ""} | message if may_be_empty else message

    def _tool_call(self, call: Any) -> Record:
        whole: Record = call if isinstance(call, dict) and "function" in call else {"function": call}
        function = whole["function"]
        if not isinstance(function, dict) or not function.get("name"):
            raise InputError(f'{self._place}: a tool call should have a "function" with a "name" and "arguments".')
        arguments = self._parsed("arguments", function.get("arguments")) or {}
        return {"type": "function"} | whole | {"function": function | {"arguments": arguments}}

    def _take(self, names: tuple[str, ...]) -> tuple[str, Any]:
        name = next((name for name in names if name in self._fields), names[0])
        return name, self._fields.pop(name, None)

    def _text(self, name: str, value: Any) -> str:
        """pandas writes an empty cell as NaN, and a numeric answer as a number."""
        if value is None or value != value:
            return ""
        return str(value) if type(value) in (int, float) else checked_text(value, name, self._place)

    def _parsed(self, name: str, value: Any) -> Any:
        """A list or an object may be given as text: as JSON or, from pandas' `to_csv`, as Python writes it."""
        if not isinstance(value, str) or not value.strip():
            return None if isinstance(value, str) else value
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return json.loads(json.dumps(parse(value.strip())))
        raise InputError(f'{self._place}: "{name}" should be a list of objects, or JSON, and is {value[:40]!r}.')

    def _unknown_layout(self, wanted: str) -> InputError:
        near = suggestion("messages", self._names, "Is it")
        advice = " For plain text, set data.kind=text." if "text" in self._names else near
        return InputError(
            f"{self._place} should have the fields {wanted}. It has: {join_names(self._names, 12)}.{advice}"
        )


def read_messages(messages: Any, place: str) -> list[Message]:
    """Checked, and with their tool calls as chat templates expect them."""
    return RecordReader({}, place).messages(messages)


def _from_transcripts(chosen: str, rejected: str) -> list[list[Message]] | None:
    """Two whole texts as conversations. None unless they have a common start."""
    if all(_SPEAKER.match(text) and "Assistant" in _SPEAKER.findall(text) for text in (chosen, rejected)):
        sides = [_turns(chosen), _turns(rejected)]
        shared = _prompt_length(*sides)
        if not shared or any(side[shared]["role"] != "assistant" for side in sides):
            raise Skipped("whose two transcripts do not first differ in a reply")
        return sides
    start = os.path.commonprefix([chosen, rejected])  # noqa: RUF071 (text, not paths)
    if chosen == rejected:
        raise Skipped("with the same reply as chosen and as rejected")
    # The replies may begin with the same words, so the prompt ends at a line or a sentence if it can.
    ends = (found.end() for end in (r"\S[^\S\n]*\n", r"[.?!:]\s", r"\S\s") for found in _last(end, start))
    if not (end := next(ends, 0)):
        return None
    prompt = {"role": "user", "content": start[:end].strip()}
    return [[prompt, {"role": "assistant", "content": text[end:].strip()}] for text in (chosen, rejected)]


def _last(pattern: str, text: str) -> list[re.Match[str]]:
    return list(re.finditer(pattern, text))[-1:]


def _turns(transcript: str) -> list[Message]:
    parts = _SPEAKER.split(transcript)[1:]
    roles = [_OTHER_ROLES.get(speaker.lower(), speaker.lower()) for speaker in parts[::2]]
    return [{"role": role, "content": said.strip()} for role, said in zip(roles, parts[1::2], strict=True)]


def _has_role(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and bool(first.keys() & {"role", "from"})


def _prompt_length(chosen: list[Message], rejected: list[Message]) -> int:
    """How many messages the two start with in common. Each keeps at least one of its own."""
    differing = (turn for turn, (first, second) in enumerate(zip(chosen, rejected, strict=False)) if first != second)
    return next(differing, min(len(chosen), len(rejected)) - 1)


def _conversation(prompt: list[Message], rest: list[Message], tools: Any, place: str) -> Conversation:
    messages: list[Message] = []
    untrained = set(range(len(prompt)))
    for number, message in enumerate([*prompt, *rest]):
        for name in _MASKS.keys() & message.keys():
            if message[name] not in (0, 1):
                raise InputError(f'{place}: a message\'s "{name}" is {message[name]!r:.20}, and can only be 0 or 1.')
            if message[name] == _MASKS[name]:
                untrained.add(number)
        messages.append({name: value for name, value in message.items() if name not in _MASKS})
    return Conversation(messages, tools, frozenset(untrained))


def _is_listed(value: Any) -> bool:
    """Whether it is a list of messages, perhaps in a cell of a CSV file."""
    return isinstance(value, list) or (isinstance(value, str) and bool(_LIST_OF_MESSAGES.match(value)))


def _lower_case(record: Record) -> Record:
    return {name.strip().lower(): value for name, value in record.items()}


def checked_messages(messages: Any, place: str) -> list[Message]:
    """Each with its `role`, and its `content` as one string. Other fields pass to the template as they are."""
    if not isinstance(messages, list) or not messages or not all(isinstance(message, dict) for message in messages):
        raise InputError(f'{place}: "messages" should be a list of objects, each with a "role" and a "content".')
    if len(messages) > MAX_MESSAGES:
        raise InputError(f"{place} has {len(messages):,} messages, and may have {MAX_MESSAGES:,}. Split it.")
    checked: list[Message] = []
    for message in messages:
        role = message.get("role")
        role = role.strip().lower() if isinstance(role, str) else role
        if role == "developer":  # OpenAI's other name for it
            role = "system"
        if role not in ROLES:
            near = suggestion(str(role)[:40], ROLES)
            raise InputError(f"{place}: a message's role is {role!r:.40}, and not one of {', '.join(ROLES)}.{near}")
        content = message.get("content")
        if isinstance(content, list):
            if not all(isinstance(part, dict) and part.get("type") == "text" for part in content):
                raise InputError(f"{place}: a message's content has a part that is not text.")
            content = "".join(checked_text(part.get("text"), "text", place) for part in content)
        content = "" if content is None and message.get("tool_calls") else checked_text(content, "content", place)
        checked.append(message | {"role": role, "content": content})
    return checked
