"""What a model can learn: a line for each objective, and the config keys that belong to it.

The list is here and not in tasks/, because a config is checked before torch is imported.
"""

from dataclasses import dataclass
from typing import Annotated, Literal

from trainkit.config.data import LABELLED_KINDS, TOKEN_KINDS
from trainkit.config.section import Fixed, NotNegative, Positive, Section, Sent, key

CUSTOM = "custom"  # stands for the objective of a config with `task:`
_IN_THE_LOSS = Fixed("it is part of the loss by which the best checkpoint is chosen")
_GENERATES = ("sample", "chat", "serve model")
_PREDICTS = ("predict", "serve model")


class ClassificationKeys(Section):
    class_weights: Annotated[Literal["balanced"] | dict[str, Positive] | None, _IN_THE_LOSS, Sent.TO_ALL] = key(
        None, "Weights in the loss, as in `{fraud: 10}`; or `balanced`, which gives every class the same total weight."
    )


class PreferenceKeys(Section):
    beta: Annotated[Positive | None, _IN_THE_LOSS, Sent.TO_SITES] = key(
        None, "How strongly DPO keeps the model near its reference. Default: 0.1."
    )


class TranscriptionKeys(Section):
    rehearsal: Annotated[NotNegative | None, Fixed("it is part of the loss")] = key(
        None, "The weight of a term in the loss that keeps Whisper from forgetting other speech. A job ignores it."
    )


class ObjectiveKeys(TranscriptionKeys, PreferenceKeys, ClassificationKeys):
    """They are written under `train`."""


@dataclass(frozen=True)
class Objective:
    module: str  # its file in tasks/
    data_kinds: tuple[str, ...]
    noun: str  # for its trained model, in messages
    commands: tuple[str, ...]  # beside those that apply to every run. The first is the usual one.
    keys: type[Section] = Section
    optional_commands: tuple[str, ...] = ()  # they apply only if the user's task defines a method for them
    has_reference_model: bool = False  # its loss needs the pretrained weights too
    head: str | None = None  # its file in tasks/heads/
    problem_type: str | None = None  # transformers' name for that head

    @property
    def is_language_model(self) -> bool:
        return any(kind in TOKEN_KINDS for kind in self.data_kinds)

    def has_same_outputs(self, other: "Objective") -> bool:
        """Whether a model that was trained for one can be fine-tuned or scored for the other."""
        return self is other or (self.is_language_model and other.is_language_model)


def _with_head(
    head: str,
    data_kinds: tuple[str, ...],
    noun: str,
    problem_type: str,
    more_commands: tuple[str, ...] = (),
    keys: type[Section] = Section,
) -> Objective:
    commands = (*_PREDICTS, "learn", *more_commands)
    return Objective("supervised", data_kinds, noun, commands, keys, head=head, problem_type=problem_type)


# The first that takes a kind of data is the default for it.
OBJECTIVES = {
    "next_token": Objective("text", ("text", "tokens"), "language model", _GENERATES),
    "chat": Objective("chat", ("chat",), "language model", _GENERATES),
    "preference": Objective(
        "preference", ("chat",), "language model", _GENERATES, PreferenceKeys, has_reference_model=True
    ),
    "classification": _with_head(
        "classes", LABELLED_KINDS, "classifier", "single_label_classification", ("serve review",), ClassificationKeys
    ),
    "regression": _with_head("number", LABELLED_KINDS, "regressor", "regression"),
    "multilabel": _with_head("tags", LABELLED_KINDS, "tagger", "multi_label_classification"),
    "transcription": Objective("transcribe", ("audio",), "speech recogniser", _PREDICTS, TranscriptionKeys),
    CUSTOM: Objective("custom", (), "task of your own", ("eval",), optional_commands=("predict",)),
}
BUILT_IN = [name for name in OBJECTIVES if name != CUSTOM]


def objectives_for(data_kind: str) -> list[str]:
    return [name for name, objective in OBJECTIVES.items() if data_kind in objective.data_kinds]


def objective_of_key(name: str) -> str | None:
    """The objective to which a key under `train` belongs. None if it is a key of all."""
    return next((owner for owner, objective in OBJECTIVES.items() if name in objective.keys.model_fields), None)


def misplaced_key(keys: ObjectiveKeys, objective: str) -> str | None:
    """A key that is set, and belongs to another objective."""
    others = ObjectiveKeys.model_fields.keys() - OBJECTIVES[objective].keys.model_fields.keys()
    return min((name for name in others if getattr(keys, name)), default=None)
