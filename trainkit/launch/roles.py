"""What this process does in a run: follow rank 0, train, or simulate a federated job. torch is imported late."""

from typing import TYPE_CHECKING

from trainkit.launch.rendezvous import is_follower
from trainkit.runs.checkpoints.checkpoint import Checkpoint

if TYPE_CHECKING:
    from trainkit.experiment.build import Experiment
    from trainkit.launch.attempt import Attempt
    from trainkit.training.ranks import Ranks


def leave_if_follower() -> None:
    if is_follower():
        from trainkit.launch.follower import follow

        raise SystemExit(follow())


def new_attempt(
    experiment: "Experiment", ranks: "Ranks", checkpoint: Checkpoint | None, stop_at: int | None
) -> "Attempt":
    if experiment.config.federated:
        from trainkit.launch.local_job import LocalJobAttempt

        return LocalJobAttempt(experiment, ranks, checkpoint, stop_at)
    from trainkit.launch.attempt import Attempt

    return Attempt(experiment, ranks, checkpoint, stop_at)
