"""One value spelt in several ways, such as True and TRUE, or 1 and 1.0, is one value."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from trainkit.base.console import join_names, say

NO_NAME = {"", "na", "n/a", "#n/a", "nan", "null", "?"}  # "None" and "-" are fair names for a class or a category
_TRUTH = {**dict.fromkeys(["true", "yes", "y", "t", "1"], True), **dict.fromkeys(["false", "no", "n", "f", "0"], False)}
_CASED_LETTERS = 5  # with this many letters in both cases, a column is an alphabet, and case counts


def normal_form(value: str) -> str:
    """Without letter case, width, repeated spaces, a last full stop, or zeros after a decimal point."""
    text = " ".join(unicodedata.normalize("NFKC", value).casefold().split())
    text = text.removesuffix(".") or text
    whole = re.fullmatch(r"(-?\d+)\.0+", text)
    return whole[1] if whole else text


def natural_order(labels: Iterable[str]) -> list[str]:
    """Sorted so that 2 comes before 10."""
    return sorted(labels, key=lambda label: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), label), label))


def truth_of(value: str) -> bool | None:
    return _TRUTH.get(normal_form(value))


def is_boolean(values: Collection[str]) -> bool:
    """Both truth values, and nothing else."""
    return {truth_of(value) for value in values if value} == {True, False}


def usual_spellings(values: Iterable[str]) -> dict[str, str]:
    """For each distinct value, the commonest of its spellings."""
    counts = Counter(values)
    pairs = sum(len(value) == 1 and value.isupper() and value.lower() in counts for value in counts)
    if pairs >= _CASED_LETTERS:
        return {value: value for value in counts}
    form: Callable[[str], object] = truth_of if _is_one_pair(counts) else normal_form
    usual: dict[object, str] = {}
    for value in sorted(counts, key=lambda value: (-counts[value], value)):
        usual.setdefault(form(value), value)
    return {value: usual[form(value)] for value in counts}


def _is_one_pair(values: Collection[str]) -> bool:
    """Single letters such as Y, N, T and F, all in one column, are more likely four codes."""
    if not is_boolean(values):
        return False
    letters = {normal_form(value) for value in values if len(value) == 1 and value.isalpha()}
    return len(letters) <= 2


def loose_forms(known: Sequence[str]) -> dict[str, int]:
    """For each normal form that stands for one of the known values, that value's index."""
    forms = {normal_form(value): index for index, value in enumerate(known)}
    if not _is_one_pair(known):
        return forms
    by_truth = {truth_of(value): index for index, value in enumerate(known) if value}
    return {word: by_truth[truth] for word, truth in _TRUTH.items()} | forms


def matcher(known: Sequence[str]) -> Callable[[str], int | None]:
    """Finds a value among the known ones: as it is spelt, or else in another spelling."""
    exact = {value: index for index, value in enumerate(known)}
    loose = loose_forms(known)
    return lambda value: exact[value] if value in exact else loose.get(normal_form(value))


def note_spellings(usual: Mapping[str, str], what: str) -> None:
    """Say which values were merged, and which differ only in spaces or punctuation and were not."""
    if merged := [f"{value!r} as {other!r}" for value, other in usual.items() if value != other]:
        say(f"{what}: reading {join_names(merged, 5).removesuffix('.')}.")
    seen: dict[str, str] = {}
    for value in sorted(set(usual.values())):
        twin = seen.setdefault("".join(normal_form(value).rstrip(",;").split()), value)
        if normal_form(twin) != normal_form(value):
            say(f"{what} has both {twin!r} and {value!r}, which count as different. If they are not, spell them alike.")
