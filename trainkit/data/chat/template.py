"""Chat templates. They come with untrusted models, so they run in Jinja's sandbox, with limits on steps and size."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from trainkit.base.errors import InputError

Message = Mapping[str, Any]

MAX_STEPS = 1_000_000  # loop iterations and calls in one rendering
MAX_TEXT = 30_000_000  # characters in the result, or items in any intermediate value
TRAINING_DATE = datetime(2025, 1, 1)

# For a model with no template of its own. The only special token that it needs is end-of-text.
PLAIN = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\\n' }}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt }}"
)

_steps: ContextVar[int] = ContextVar("steps")


class ChatTemplate:
    """Renders as transformers does. In training the date is fixed, so a conversation always has the same tokens."""

    def __init__(self, source: str, special_tokens: Mapping[str, str], uses_today: bool = False) -> None:
        sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, "jinja2.ext.loopcontrols"])
        sandbox.filters |= {"tojson": _to_json, "_metered": _metered, "_bounded": _bounded}
        sandbox.globals |= {"raise_exception": _refuse, "tools": None, "documents": None, **special_tokens}
        has_own_date = re.search(r"strftime_now\s+is\s+(not\s+)?defined", source)  # as Llama 3.2's has
        if uses_today or not has_own_date:
            sandbox.globals["strftime_now"] = lambda form: (datetime.now() if uses_today else TRAINING_DATE).strftime(
                form
            )
        try:
            tree = _Budgeted().visit(sandbox.parse(source))
            self._template = sandbox.from_string(tree.set_environment(sandbox))
        except (jinja2.TemplateError, RecursionError, SyntaxError) as error:
            raise InputError(f"The chat template is not valid Jinja ({error}). Fix it, or give another.") from None

    def render(self, messages: Sequence[Message], for_reply: bool, tools: Any = None, variables: Any = None) -> str:
        """`for_reply` appends the generation prompt, which opens the assistant's next turn."""
        _steps.set(0)
        pieces = []
        size = 0
        try:
            given = {"messages": messages, "add_generation_prompt": for_reply, "tools": tools}
            for piece in self._template.generate((variables or {}) | given):
                pieces.append(piece)
                size += len(piece)
                _check_size(size)
        except Exception as error:  # a template can fail in any way that an expression can
            raise InputError(f"The chat template refuses these messages: {error}") from None
        return "".join(pieces)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["+", "*", "**"])

    def call(__self, __context: Context, __obj: Any, *args: Any, **kwargs: Any) -> Any:
        _count_step()
        return _bounded(super().call(__context, __obj, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator != "+" and isinstance(left, int) and isinstance(right, int):
            _check_size(1000 * left.bit_length() * (right if operator == "**" else 1))
        elif operator == "*":
            _check_size(abs(_size(left) * _size(right)))
        return _bounded(super().call_binop(context, operator, left, right))


class _Budgeted(NodeTransformer):
    """The sandbox has no hook for a loop or for `~`, so a filter is put around each."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        node.iter = nodes.Filter(node.iter, "_metered", [], [], None, None, lineno=node.lineno)
        return self.generic_visit(node)

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        return nodes.Filter(self.generic_visit(node), "_bounded", [], [], None, None, lineno=node.lineno)


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for transformers. We accept the tag and ignore it."""

    tags = {"generation"}  # noqa: RUF012 (Jinja's own form)

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _count_step() -> None:
    steps = _steps.get() + 1
    _steps.set(steps)
    if steps > MAX_STEPS:
        raise SecurityError(f"it takes more than {MAX_STEPS:,} steps")


@jinja2.pass_context  # prevents constant folding
def _metered(_: Context, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _count_step()
        yield item


def _size(value: Any) -> Any:
    return len(value) if isinstance(value, Sized) else value


def _check_size(size: float) -> None:
    if size > MAX_TEXT:
        raise SecurityError("it makes a value that is too large")


def _bounded(value: Any) -> Any:
    _check_size(len(value) if isinstance(value, str | list | tuple) else 0)
    return value


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own `tojson` escapes HTML, and sorts the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
