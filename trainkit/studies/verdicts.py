"""What a comparison shows, in sentences: for its report, and for the dashboard."""

from statistics import fmean

from trainkit.studies import table
from trainkit.studies.compare import Comparison
from trainkit.studies.group import Group, final_metric, mean_curve, metric_at

MAX_LISTED = 10  # settings that get a sentence


def verdicts(comparison: Comparison) -> list[str]:
    """What may be concluded, each time with its evidence."""
    if not (best := comparison.best):
        has_finished = any(group.values for group in comparison.groups)
        return [
            "No two of these runs can be compared."
            if has_finished
            else "No run has finished, so there is no result yet."
        ]
    finished = [group for group in comparison.groups[1:] if group.values]
    return [
        *winner(comparison),
        *(_against(group, best) for group in finished[:MAX_LISTED]),
        *unfinished(comparison),
    ]


def winner(comparison: Comparison) -> list[str]:
    if not (best := comparison.best):
        return []
    metric = comparison.metric
    if len(comparison.groups) == 1:
        sentence = f"{best.label} has {metric} {_evidence(best)}."
    else:
        count = sum(bool(group.values) and group.verdict != "not comparable" for group in comparison.groups)
        extreme = "highest" if comparison.higher_is_better else "lowest"
        are_dropped = all(group.dropped for group in comparison.groups[1:])
        alone = "The search dropped all the others." if are_dropped else "No other has finished."
        why = f"That is the {extreme} of the {count:,} settings that finished." if count > 1 else alone
        sentence = f"The best is {best.label}, with {metric} {_evidence(best)}. {why}"
    for name in sorted({"val_acc", "val_wer", "val_mae"} - {metric}):
        if others := [value for run in best.counted.values() if (value := final_metric(run, name)) is not None]:
            sentence += f" That setting's {name} is {fmean(others):.4f}."
    return [sentence]


def unfinished(comparison: Comparison) -> list[str]:
    """Why the settings that were stopped early do not count, and what choosing among many does to the figure."""
    best = comparison.best
    count = len(comparison.groups)
    paused = [group for group in comparison.groups if group.paused_at]
    sentences = []
    if dropped := sum(bool(group.dropped) for group in paused):
        sentences.append(
            f"The search dropped {dropped:,} of the {count:,} settings early, since others were ahead at the same step."
        )
    if others := len(paused) - dropped:
        sentences.append(f"{others:,} of the {count:,} settings are paused, and have no final result.")
    if best and paused:
        sentences += _better_when_stopped(comparison, best, paused)
    if best and count > 2:
        sentences.append(
            f"The best of {count:,} settings was chosen on this validation data, so its "
            f"{comparison.metric} is somewhat optimistic. New seeds, or a test set, give a fairer figure."
        )
    return sentences


def _better_when_stopped(comparison: Comparison, best: Group, paused: list[Group]) -> list[str]:
    """A figure from the middle of a run may beat the winner's final one, since models can get worse."""
    sign = -1 if comparison.higher_is_better else 1
    final = best.mean or 0
    step, value, label = min(
        ((*group.paused_at, group.label) for group in paused if group.paused_at), key=lambda own: sign * own[1]
    )
    if sign * value >= sign * final:
        return []
    then = [found for run in best.counted.values() if (found := metric_at(run, best.metric, step)) is not None]
    sentence = (
        f"{label} had {value:.4f} at step {step:,}, which is better than the winner's final {final:.4f}. "
        "It cannot win, since it did not finish"
    ) + (f", and at that step the winner had {fmean(then):.4f}." if then else ".")
    curve = [point for point in mean_curve(best.curves(best.metric)) if point[0]]
    peak_step, peak, *_ = min(curve, key=lambda point: sign * point[1], default=(0, final))
    if sign * peak < sign * final:
        sentence += (
            f" The winner was at its best at step {peak_step:,}, with {peak:.4f}, and got worse from there. "
            "Try fewer steps, or train.default_checkpoint=best."
        )
    return [sentence]


def _evidence(group: Group) -> str:
    if group.spread is None:
        interval = next(iter(group.counted.values())).scores.get("intervals", {}).get(group.metric)
        return f"{group.mean:.4f} on one {group.unit}" + (
            f" (95% interval {interval[0]:.4f} to {interval[1]:.4f})" if interval else ""
        )
    extent = f"{min(group.values):.4f} to {max(group.values):.4f}"
    return f"{group.mean:.4f} (the mean of {len(group.values)} {group.unit}s, from {extent})"


def _against(group: Group, best: Group) -> str:
    found, gap = f"{group.label} has {_evidence(group)}.", abs((group.mean or 0) - (best.mean or 0))
    if group.verdict == "not comparable":
        return f"{found} It cannot be compared with the best, because the data or the tokenizer differs."
    if group.p_value is None:
        return f"{found} That is {gap:.4f} behind, but one {group.unit} cannot show whether this is chance."
    p_value = table.p_value_text(group.p_value) + (f", paired by {group.unit}" if group.is_paired else "")
    if group.verdict == "worse":
        return f"{found} It is worse by {gap:.4f}, which chance is unlikely to explain ({p_value})."
    return f"{found} That is {gap:.4f} behind, which chance could explain ({p_value}), so it may be as good."
