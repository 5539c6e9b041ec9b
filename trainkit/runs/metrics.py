"""`Metric`: what a reported figure means. A task declares its own, and the manifest stores them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

from trainkit.base import units
from trainkit.base.errors import InputError, suggestion

BASELINE = "val_baseline_"  # `val_baseline_acc` is the `val_acc` of a constant guess
SOURCE_LOSS = "val_loss/"  # `val_loss/books` is the `val_loss` of the source called books


@dataclass(frozen=True)
class Metric:
    name: str  # as it is logged, such as `val_mrr`
    higher_is_better: bool | None  # None: it cannot choose a checkpoint or rank runs
    text: str = ""  # how a summary shows it, with {} for the value. Default: its name, and then the value.
    is_share: bool = False  # it is shown as a percentage
    decimals: int | None = None  # Default: four significant digits
    denominator: str | None = None  # the sum that weights it when its values on several parts of the data are combined
    baseline: str | None = None  # the constant guess that it is compared with, such as "the mean"
    is_printed_each_time: bool = True  # at every evaluation, and not only in the summary
    bounds: Sequence[float | None] | None = None  # its lowest and highest possible value, which an interval respects
    meaning: str = ""  # a sentence or two, for a reader who knows no machine learning
    headline: str = ""  # a sentence with {} for the value. The first metric of a task that has one sums the model up.

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and isinstance(self.higher_is_better, bool | None)):
            raise InputError(
                'A metric takes its name and True or False, as in Metric("val_mrr", higher_is_better=True).'
            )

    @property
    def sign(self) -> int:
        """Times this, a lower value is better."""
        return -1 if self.higher_is_better else 1

    @property
    def short_name(self) -> str:
        return self.name.removeprefix("val_")

    def number(self, value: float) -> str:
        if self.is_share:
            return f"{value:.2%}"
        return units.significant(value) if self.decimals is None else units.number(value, self.decimals)

    def format(self, *values: float) -> str:
        """One value, or an interval."""
        shown = " to ".join(map(self.number, values))
        return self.text.replace("{}", shown) if self.text else f"{self.short_name} {shown}"


MAX_EXPONENT = 700  # a loss beyond it has a perplexity that overflows
POSITIVE = (0, None)
UP_TO_ONE = (0, 1)
LOSS = Metric(
    "val_loss",
    False,
    denominator="count",
    bounds=POSITIVE,
    meaning="What training lowers. It serves to compare models on the same data.",
    headline="The model's loss is {}. Lower is better.",
)
ACCURACY = Metric(
    "val_acc",
    True,
    "accuracy {}",
    is_share=True,
    denominator="count",
    baseline="the commonest class",
    bounds=UP_TO_ONE,
    meaning="The share of its answers that are right.",
    headline="The model is right on {} of these examples.",
)
MAE = Metric(
    "val_mae",
    False,
    denominator="count",
    baseline="the mean",
    bounds=POSITIVE,
    meaning="How far off it is, on average.",
    headline="The model is off by {} on average.",
)
RMSE = Metric(
    "val_rmse", False, baseline="the mean", bounds=POSITIVE, meaning="The same, but large misses count for more."
)
WER = Metric(
    "val_wer",
    False,
    "WER {}",
    is_share=True,
    denominator="words",
    bounds=UP_TO_ONE,
    meaning="The share of words that are wrong.",
    headline="The model gets {} of the words wrong.",
)  # but for insertions
CER = Metric(
    "val_cer", False, "CER {}", is_share=True, bounds=UP_TO_ONE, meaning="The share of characters that are wrong."
)
PERPLEXITY = Metric(
    "val_perplexity",
    False,
    "perplexity {}",
    decimals=2,
    is_printed_each_time=False,
    bounds=POSITIVE,
    meaning="Among how many equally likely continuations it seems to choose. Lower is better.",
)
BITS_PER_BYTE = Metric(
    "val_bits_per_byte", False, "{} bits per byte", decimals=3, is_printed_each_time=False, bounds=POSITIVE
)
COUNTS = ("val_tokens", "val_examples", "val_replies", "val_documents")  # they say what the metrics were measured on

# These need no declaration. Nor does a name that ends in one of these words.
_STANDARD = (LOSS, ACCURACY, MAE, RMSE, WER, CER, PERPLEXITY, BITS_PER_BYTE)
_HIGHER_IS_BETTER = dict.fromkeys(["acc", "accuracy", "f1", "auc", "precision", "recall", "r2", "score"], True)
_HIGHER_IS_BETTER |= dict.fromkeys(["loss", "mae", "mse", "rmse", "wer", "cer", "perplexity"], False)
_STATED_DIRECTIONS = {"max": True, "min": False}


def metric_named(name: str, declared: Iterable[Metric] = ()) -> Metric:
    for metric in (*declared, *_STANDARD):
        if metric.name == name:
            return metric
    if name.startswith(SOURCE_LOSS):
        return Metric(name, False, f"{name.removeprefix(SOURCE_LOSS)} {{}}", meaning="The loss on that source alone.")
    last_word = re.split(r"[\W_]", name)[-1]
    return Metric(name, _HIGHER_IS_BETTER.get(last_word))


def headline_metric(figures: Mapping[str, Any], declared: Iterable[Metric] = ()) -> Metric:
    """The one of `figures` that says best how good the model is, in its user's terms."""
    found = (
        metric
        for metric in (*declared, *_STANDARD)
        if metric.headline and isinstance(figures.get(metric.name), int | float)
    )
    return next((metric for metric in found if metric.name != LOSS.name), LOSS)


def split_direction(given: str) -> tuple[str, bool | None]:
    """The name in `--metric NAME[:max|:min]`, and whether it says that higher is better."""
    name, _, suffix = given.rpartition(":")
    return (name, _STATED_DIRECTIONS[suffix]) if name and suffix in _STATED_DIRECTIONS else (given, None)


def ranking_metric(given: str, declared: Sequence[Metric]) -> Metric:
    """The metric that `--metric` names. `declared` has those of all the runs that are to be ranked."""
    name, stated = split_direction(given)
    metric = metric_named(name, declared)
    if stated is not None:
        return replace(metric, higher_is_better=stated)
    advice = f"Say which is better with --metric {name}:max or --metric {name}:min."
    if len({other.higher_is_better for other in declared if other.name == name}) > 1:
        raise InputError(f"These runs disagree on whether a higher {name} is better. {advice}")
    if metric.higher_is_better is None:
        near = suggestion(name, {other.name for other in declared} - {name})
        raise InputError(f"Nothing declares whether a higher {name} is better.{near} {advice}")
    return metric


def checked_metrics(given: object, where: str) -> tuple[Metric, ...]:
    if not isinstance(given, list | tuple) or not all(isinstance(metric, Metric) for metric in given):
        raise InputError(f'{where} should be a list, as in [trainkit.Metric("val_mrr", higher_is_better=True)].')
    return tuple(given)


def to_records(metrics: Iterable[Metric]) -> list[dict[str, Any]]:
    return [asdict(metric) for metric in metrics]


def from_records(records: Iterable[Mapping[str, Any]]) -> list[Metric]:
    """A record that cannot be read is left out, so that a damaged manifest does not stop `compare`."""
    metrics = []
    for record in records:
        with suppress(TypeError, InputError):
            metrics.append(Metric(**record))
    return metrics
