"""What a model can learn: a line for each objective, and the config keys that belong to it.

The list is here and not in tasks/, because a config is checked before torch is imported.
"""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import field_validator

from trainkit.config.data import LABELLED_KINDS
from trainkit.config.section import (
    Count,
    CountOrZero,
    Fixed,
    Names,
    NotNegative,
    Positive,
    Section,
    Sent,
    key,
    names_code,
)

CUSTOM = "custom"  # stands for the objective of a config with `task:`
CUSTOM_LANGUAGE = "custom_language"  # and of one with `task:` and a model.pretrained
_IN_THE_LOSS = Fixed("it is part of the loss by which the best checkpoint is chosen")
_GENERATES = ("sample", "chat", "serve model")
_PREDICTS = ("predict", "serve model")
_IN_THE_SCORES = Fixed("a run's scores are comparable only if they are measured in one way")
REFERENCE_SCORES = ("exact_match", "valid_json", "json_fields", "chrf")  # tasks/language/reply_scores.py computes them
NEEDED_REPLIES = 64  # at each evaluation, whatever they cost, if a run is about their scores


def is_reference_score(metric: str | None) -> bool:
    """`metric` may end in `:max`."""
    return str(metric).partition(":")[0].removeprefix("val_") in REFERENCE_SCORES


class ClassificationKeys(Section):
    class_weights: Annotated[Literal["balanced"] | dict[str, Positive] | None, _IN_THE_LOSS, Sent.TO_ALL] = key(
        None, "Weights in the loss, as in `{fraud: 10}`; or `balanced`, which gives every class the same total weight."
    )


class PreferenceKeys(Section):
    beta: Annotated[NotNegative | None, _IN_THE_LOSS, Sent.TO_SITES] = key(
        None, "How strongly the model is kept near its reference. Default: 0.1 for DPO, and 0.04 for GRPO."
    )


class ReplyKeys(Section):
    score: Annotated[Names | None, _IN_THE_SCORES] = key(
        None, "Your functions that score a held-out reply, each as `file.py:name`. They are reported as `val_<name>`."
    )
    eval_replies: Annotated[CountOrZero | None, _IN_THE_SCORES] = key(
        None, "How many held-out prompts each evaluation replies to. Default: as many as fit in a fifth of the run."
    )
    max_reply_tokens: Annotated[Count | None, _IN_THE_SCORES] = key(
        None, "Where a generated reply is cut. Default: a little past the data's longest reply, or else 256."
    )

    @field_validator("score")
    @classmethod
    def _are_functions(cls, value: list[str] | None) -> list[str] | None:
        if not all(map(names_code, value or [])):
            raise ValueError("should name your functions as file.py:name. The built-in scores need no key")
        return value


class RewardKeys(PreferenceKeys, ReplyKeys):
    reward: Annotated[Names | None, _IN_THE_LOSS] = key(
        None,
        "What GRPO raises: the sum of these scores. Each is your `file.py:name`, or one of "
        f"{', '.join(f'`{name}`' for name in REFERENCE_SCORES)}.",
    )
    rollouts: Count | None = key(None, "The replies that GRPO samples for each prompt. Default: 8.", ge=2, le=1024)

    @field_validator("reward")
    @classmethod
    def _are_scores(cls, value: list[str] | None) -> list[str] | None:
        names = [name if names_code(name) else name.removeprefix("val_") for name in value or []]
        if not all(name in REFERENCE_SCORES or names_code(name) for name in names):
            raise ValueError(f"should be file.py:name, or one of {', '.join(REFERENCE_SCORES)}")
        return names or None


class TranscriptionKeys(Section):
    rehearsal: Annotated[NotNegative | None, Fixed("it is part of the loss")] = key(
        None, "The weight of a term in the loss that keeps Whisper from forgetting other speech. A job ignores it."
    )


class ObjectiveKeys(TranscriptionKeys, RewardKeys, ClassificationKeys):
    """They are written under `train`."""


@dataclass(frozen=True)
class Objective:
    module: str  # its module in tasks/
    data_kinds: tuple[str, ...]
    noun: str  # for its trained model, in messages
    commands: tuple[str, ...]  # beside those that apply to every run. The first is the usual one.
    keys: type[Section] = Section
    optional_commands: tuple[str, ...] = ()  # without a run's name, they choose such a run only if no other fits
    has_reference_model: bool = False  # its loss needs the pretrained weights too
    head: str | None = None  # its file in tasks/heads/
    problem_type: str | None = None  # transformers' name for that head

    @property
    def is_language_model(self) -> bool:
        return self.commands == _GENERATES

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


def _generating(
    module: str, data_kinds: tuple[str, ...], keys: type[Section] = Section, has_reference_model: bool = False
) -> Objective:
    return Objective(module, data_kinds, "language model", _GENERATES, keys, ("predict",), has_reference_model)


# The first that takes a kind of data is the default for it.
OBJECTIVES = {
    "next_token": _generating("language.text", ("text", "tokens")),
    "chat": _generating("language.chat", ("chat",), ReplyKeys),
    "preference": _generating("language.preference", ("chat",), PreferenceKeys, has_reference_model=True),
    "reward": _generating("language.reward", ("chat",), RewardKeys, has_reference_model=True),
    "classification": _with_head(
        "classes", LABELLED_KINDS, "classifier", "single_label_classification", ("serve review",), ClassificationKeys
    ),
    "regression": _with_head("number", LABELLED_KINDS, "regressor", "regression"),
    "multilabel": _with_head("tags", LABELLED_KINDS, "tagger", "multi_label_classification"),
    "transcription": Objective("speech.transcribe", ("audio",), "speech recogniser", _PREDICTS, TranscriptionKeys),
    "entities": Objective("entities", ("entities",), "entity recogniser", _PREDICTS),
    "embedding": Objective("embedding", ("pairs",), "embedding model", _PREDICTS),
    CUSTOM: Objective("custom", (), "task of your own", ("eval",), optional_commands=("predict",)),
    CUSTOM_LANGUAGE: _generating("language.custom", ()),
}
BUILT_IN = [name for name, objective in OBJECTIVES.items() if objective.data_kinds]


def objectives_for(data_kind: str) -> list[str]:
    return [name for name, objective in OBJECTIVES.items() if data_kind in objective.data_kinds]


def objective_of_key(name: str) -> str | None:
    """The objective to which a key under `train` belongs. None if it is a key of all."""
    return next((owner for owner, objective in OBJECTIVES.items() if name in objective.keys.model_fields), None)


def misplaced_key(keys: ObjectiveKeys, objective: str) -> str | None:
    """A key that is set, and belongs to another objective."""
    others = ObjectiveKeys.model_fields.keys() - OBJECTIVES[objective].keys.model_fields.keys()
    return min((name for name in others if getattr(keys, name)), default=None)
