"""A comparison as a table."""

import re
from collections import Counter

from trainkit.base.console import escape_controls
from trainkit.base.student import SIGNIFICANCE
from trainkit.studies.compare import Comparison
from trainkit.studies.group import Group, shown

_TESTS = {
    "seed": "a t-test over the seeds, which is paired if the two share them",
    "fold": "a paired t-test over the folds, corrected for their shared training examples",
}


def rows(comparison: Comparison) -> list[list[str]]:
    """A heading, and a row for each group."""
    keys = [] if comparison.has_unrelated_runs else comparison.chosen_keys
    table = [["#", *(keys or ["name"]), comparison.metric, "std", f"{comparison.unit}s", "verdict"]]
    for rank, group in enumerate(comparison.groups, start=1):
        settings = [shown(group.settings[key]) for key in keys] or [group.label]
        numbers = ["-" if value is None else f"{value:.4f}" for value in (group.mean, group.spread)]
        table.append(
            [str(rank), *settings, *numbers, str(len(group.values) or "-"), verdict_text(group, comparison.groups[0])]
        )
    return table


def number_columns(table: list[list[str]]) -> tuple[int, ...]:
    return 0, *range(len(table[0]) - 4, len(table[0]) - 1)


def method(comparison: Comparison) -> str:
    """What a reader has to know about the figures. It may be empty."""
    sentences = []
    if any(group.is_tested_on_examples for group in comparison.groups):
        sentences.append(
            f"A single run is tested against the best, example by example; significant means p < {SIGNIFICANCE}. "
            "That compares two models. To compare their settings, add seeds."
        )
    if any(group.p_value is not None and not group.is_tested_on_examples for group in comparison.groups):
        test = _TESTS[comparison.groups[0].unit]
        sentences.append(f"Each row is tested against the best with {test}; significant means p < {SIGNIFICANCE}.")
    if any(run.best_figures for run in comparison.runs):
        sentences.append(
            "The figures are of the checkpoint that the other commands use. A best checkpoint was chosen on the same "
            "data, so its figure is a little optimistic."
        )
    return " ".join(sentences)


def markdown(comparison: Comparison) -> str:
    table = rows(comparison)
    rule = ["---:" if column in number_columns(table) else "---" for column in range(len(table[0]))]
    heading, *body = ([_as_markdown_text(cell) for cell in row] for row in table)
    lines = "\n".join(f"| {' | '.join(row)} |" for row in [heading, rule, *body])
    return "\n\n".join(filter(None, [lines, method(comparison), *comparison.warnings]))


def p_value_text(p_value: float) -> str:
    return "p < 0.001" if p_value < 0.001 else f"p = {p_value:.2g}"


def verdict_text(group: Group, best: Group) -> str:
    if (dropped := group.dropped) and dropped.step:
        going_on = f"the best {dropped.kept:,}" if dropped.kept > 1 else "the best"
        value = f"{dropped.value:.4f}" if dropped.metric == group.metric else f"{dropped.metric} {dropped.value:.4f}"
        place = f"it ranked {dropped.rank:,} of the {dropped.of:,} settings at that step"
        return f"dropped at step {dropped.step:,} with {value}: {place}, and only {going_on} went on"
    if group.paused_at:
        return f"paused; {group.paused_at[1]:.4f} by step {group.paused_at[0]:,}"
    if group.p_value is None:
        verdict = group.verdict
    elif group.verdict == "worse":
        verdict = f"worse ({p_value_text(group.p_value)})"
    elif group.is_tested_on_examples:
        verdict = f"not significant on these examples ({p_value_text(group.p_value)})"
    else:
        count = min(len(group.values), len(best.values))
        verdict = f"not significant with {count} {group.unit}s ({p_value_text(group.p_value)})"
    left_out = ", ".join(f"{count} {state}" for state, count in Counter(group.left_out).items())
    return verdict + (f" ({left_out})" if left_out else "")


def _as_markdown_text(cell: str) -> str:
    """An underscore inside a word, and a < before a space, are text already."""
    return re.sub(r"[\\`*\[\]|&~$]|<(?! )|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", escape_controls(cell))
