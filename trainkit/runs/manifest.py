"""The keys of manifest.json. It stays a dict, because `Run.manifest` is public and takes a script's own keys too."""

from typing import Any, Literal, NotRequired, TypedDict

RunKind = Literal["train", "federated", "learner", "script"]


class AttemptRecord(TypedDict):
    """One start or resume."""

    first_step: int
    generation: str | None  # the checkpoint that it began from
    continues: int | None  # the attempt that saved that checkpoint
    started_at: str
    host: str
    overrides: dict[str, Any]
    config: dict[str, Any]
    device: str
    hardware: str
    threads: int
    ranks: int
    precision: str
    torch: str
    torchrun: NotRequired[bool]
    hosted: NotRequired[bool]  # by a coordinator


class SourceRecord(TypedDict):
    sha256: str
    files: int
    bytes: int


class DataRecord(TypedDict):
    """It also holds the task's own sizes, such as `train_tokens`."""

    revision: str
    sources: dict[str, SourceRecord]  # by the key under `data`
    split: NotRequired[dict[str, Any]]  # its `kind` and its `description`; and `has_folds`, one for each member


class LearnerSource(TypedDict):
    run_id: str
    weights_sha256: str | None


class LearnerRecord(TypedDict):
    source: LearnerSource
    trainable: list[str] | None
    has_protected_data: NotRequired[bool]  # that of the source, under differential privacy


class ParentRecord(TypedDict):
    """The run that `refit` trained again, and what was measured on its validation set."""

    run_id: str
    figures: dict[str, Any]
    intervals: dict[str, list[float]]
    calibration: dict[str, Any]


class Manifest(TypedDict, total=False):
    """A damaged one has no keys at all. The last evaluation's other metrics, such as `val_acc`, are here too."""

    # In every run.
    schema: int  # the version of the whole folder
    kind: RunKind
    run_id: str
    name: str
    seed: int
    state: str  # running, paused, completed, failed or cancelled
    error: str | None
    diverged: bool | None
    started_at: str
    finished_at: str | None
    wall_seconds: float
    peak_memory_bytes: int
    code_commit: str
    code_dirty: bool  # whether the code or the configs that the run uses had uncommitted changes
    code_diff_sha256: str | None
    code_modules: dict[str, str | None]  # for each imported module of the repository, the hash of its changes
    config_sha256: str
    command: str
    host: str
    python: str
    torch: str | None
    trainkit: str
    packages: dict[str, str]
    declared_metrics: list[dict[str, Any]]  # the fields of each `Metric`

    # In a script's run that was reopened with another config: each `config`, with its `first_step`.
    configs: list[dict[str, Any]]

    # In all runs except scripts'.
    parameters: int
    data: DataRecord
    code_sha256: str | None
    functions: dict[str, str]  # the hash of each of `Config.functions`, if it has any
    binding: dict[str, str]  # the fields of `Binding`
    copies: dict[str, str]  # the hashes of the files that were copied into the run
    attempts: list[AttemptRecord]
    reproduces: str
    parent: ParentRecord
    torchrun_launch: str  # by which a restart finds the run
    step: int  # these three describe the current checkpoint, when the last attempt ended
    val_loss: float | None
    weights_sha256: str | None
    best_figures: dict[str, Any]  # `RunFolder.best_figures`, when a run of the kind `train` was last completed
    best_checkpoint: str | None  # the name of the checkpoint that they are of

    # In a federated job.
    job: dict[str, Any]  # the fields of the protocol's `job` object that never change
    layout: list[Any]
    hosted: bool  # whether it belongs to a coordinator
    goes_on: bool  # whether the next coordinator starts it
    rollbacks: int

    learner: LearnerRecord
