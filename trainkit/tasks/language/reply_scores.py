"""How good a reply is: against its reference, and by the user's own functions. Higher is better for all."""

import inspect
import json
import math
import numbers
import traceback
from collections import Counter
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trainkit.base.console import join_names
from trainkit.base.errors import InputError, TrainkitError, suggestion
from trainkit.base.user_code import Code
from trainkit.data.chat.prompts import Prompt
from trainkit.runs.metrics import UP_TO_ONE, Metric

CHRF_ORDER = 6  # characters in the longest n-gram
CHRF_BETA = 2  # recall counts this many times as much as precision
_OFFERED = ("reply", "reference", "prompt", "messages", "finished")
_TAKEN = ("loss", "perplexity", "tokens", "examples", "replies", "step")  # by the figures that every such run has


def _share(name: str, text: str, meaning: str, headline: str = "") -> Metric:
    return Metric(
        f"val_{name}",
        True,
        text,
        is_share=True,
        denominator="replies",
        bounds=UP_TO_ONE,
        meaning=meaning,
        headline=headline,
    )


METRICS = {
    "exact_match": _share(
        "exact_match",
        "exact match {}",
        meaning="The share of its replies that equal the reference.",
        headline="The model's reply equals the reference for {} of these prompts.",
    ),
    "valid_json": _share(
        "valid_json", "valid JSON {}", meaning="The share of its replies that are a JSON object or array."
    ),
    "json_fields": _share(
        "json_fields",
        "right fields {}",
        meaning="The share of the JSON fields that are right. Missing and extra ones count as wrong.",
    ),
    "chrf": replace(
        _share(
            "chrf", "chrF {}", meaning="How much of the wording a reply shares with the reference. 1 is the same text."
        ),
        is_share=False,
        decimals=3,
    ),
}


class Generated(NamedTuple):
    text: str
    finished: bool  # False if it was cut short


class Scorer:
    """`built_in` are names in METRICS."""

    def __init__(self, built_in: Sequence[str], functions: Sequence[Code]) -> None:
        self._built_in = built_in
        self._functions = {score_name(code.spec): code for code in functions}
        self.names = [*self._functions, *built_in]
        self.unbounded: set[str] = set()  # the scores that have been seen outside 0 to 1

    def metrics(self) -> list[Metric]:
        return [METRICS.get(name) or own_metric(name, name not in self.unbounded) for name in self.names]

    def check(self, prompt: Prompt) -> None:
        """Refuse a function that asks for what a record does not have."""
        for code in self._functions.values():
            _arguments(code, prompt, Generated("", True))

    def scores(self, prompt: Prompt, reply: Generated) -> dict[str, float]:
        """By name. One that needs a reference is NaN without it, and one for JSON is NaN if that is no JSON."""
        own = {name: _called(code, prompt, reply) for name, code in self._functions.items()}
        self.unbounded |= {name for name, value in own.items() if not 0 <= value <= 1}
        built_in = reference_scores(reply.text, prompt.reference) if self._built_in else {}
        return own | {name: built_in.get(name, math.nan) for name in self._built_in}


def score_name(spec: str) -> str:
    """Of a built-in score, or of `file.py:name`."""
    place, _, name = spec.rpartition(":")
    return f"own_{name}" if place and name in (*METRICS, *_TAKEN, "reward") else name


def own_metric(name: str, is_up_to_one: bool) -> Metric:
    return Metric(f"val_{name}", True, denominator="replies", bounds=UP_TO_ONE if is_up_to_one else None)


def suitable_scores(references: Sequence[str | None]) -> list[str]:
    given = [reference for reference in references if reference is not None]
    if not given:
        return []
    is_json = 2 * sum(_fields(_answer(reference)) is not None for reference in given) >= len(given)
    return list(METRICS) if is_json else ["exact_match", "chrf"]


def reference_scores(reply: str, reference: str | None) -> dict[str, float]:
    reply = _answer(reply)
    said = _fields(reply)
    if reference is None:
        return {"valid_json": float(said is not None)}
    reference = _answer(reference)
    scores = {"exact_match": float(reply == reference), "chrf": chrf(reply, reference)}
    if (wanted := _fields(reference)) is None:
        return scores
    paths = wanted.keys() | (said or {}).keys()
    right = sum(said.get(path) == value for path, value in wanted.items()) if said else 0
    return scores | {
        "exact_match": float(said == wanted),
        "valid_json": float(said is not None),
        "json_fields": right / len(paths),
    }


def chrf(reply: str, reference: str) -> float:
    """The F-score of character n-grams (Popović, 2015), from 0 to 1. It needs no spaces between words."""
    texts = ["".join(text.split()) for text in (reply, reference)]
    precisions, recalls = [], []
    for size in range(1, min(CHRF_ORDER, *map(len, texts)) + 1):
        said, wanted = (Counter(text[at : at + size] for at in range(len(text) - size + 1)) for text in texts)
        shared = (said & wanted).total()
        precisions.append(shared / said.total())
        recalls.append(shared / wanted.total())
    if not any(precisions):
        return 0.0
    precision, recall = (sum(values) / len(values) for values in (precisions, recalls))
    return (1 + CHRF_BETA**2) * precision * recall / (CHRF_BETA**2 * precision + recall)


def _answer(text: str) -> str:
    """Without a reasoning model's thinking."""
    return text.rpartition("</think>")[2].strip()


def _fields(text: str) -> dict[tuple[str | int, ...], object] | None:
    """The values in a JSON object or array, by their paths. None if the text is neither."""
    try:
        value = json.loads(text, parse_int=Decimal, parse_float=Decimal, parse_constant=_refuse_constant)
        return dict(_leaves(value, ())) if isinstance(value, dict | list) else None
    except (ValueError, ArithmeticError, RecursionError):
        return None


def _refuse_constant(name: str) -> None:
    raise ValueError(f"JSON has no {name}")


def _leaves(value: Any, path: tuple[str | int, ...]) -> Iterator[tuple[tuple[str | int, ...], object]]:
    if not (isinstance(value, dict | list) and value):
        yield path, (type(value), value)  # in Python, True equals 1
        return
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _leaves(inner, (*path, key))


def _arguments(code: Code, prompt: Prompt, reply: Generated) -> dict[str, Any]:
    own = (reply.text.strip(), prompt.reference, prompt.text, prompt.conversation.messages, reply.finished)
    offered = prompt.record | dict(zip(_OFFERED, own, strict=True))
    parameters = inspect.signature(code.target).parameters
    name = Path(code.spec).name
    if "reply" not in parameters:
        raise InputError(
            f"{name} needs a parameter called reply. It is called with one reply, and returns a number, "
            "as in: def score(reply, reference): return float(reply == reference)"
        )
    for parameter in parameters.values():
        is_optional = parameter.default is not parameter.empty or parameter.kind in _VARIADIC
        if not is_optional and parameter.name not in offered:
            raise InputError(
                f"{name} takes {parameter.name}, and {prompt.place} has no such field."
                f"{suggestion(parameter.name, offered)} It can take: {join_names(list(offered), 20)}. "
                f"For a field that only some records have, write {parameter.name}=None."
            )
    takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    return deepcopy({key: value for key, value in offered.items() if takes_any or key in parameters})


_VARIADIC = (inspect.Parameter.VAR_KEYWORD, inspect.Parameter.VAR_POSITIONAL)


def _called(code: Code, prompt: Prompt, reply: Generated) -> float:
    arguments = _arguments(code, prompt, reply)
    name = Path(code.spec).name
    case = f"for the reply {reply.text[:200]!r} to {prompt.place}"
    advice = "It must return a number for any text. Fix it, and start a new run."
    try:
        value = code.target(**arguments)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)[1:]
        own = [frame for frame in frames if Path(frame.filename).name in map(_file_name, code.files)] or frames
        line = f" at {Path(own[-1].filename).name}:{own[-1].lineno}" if own else ""
        raise TrainkitError(f"{name} raised {type(error).__name__}{line} ({error}), {case}. {advice}") from error
    if not isinstance(value, numbers.Real | np.bool_) or not math.isfinite(value):
        raise TrainkitError(f"{name} returned {value!r:.60}, {case}. {advice}")
    return float(value)


def _file_name(path: str) -> str:
    return Path(path).name
