"""A rank other than 0. It trains as rank 0's plan says, and writes nothing. `--nproc` runs this file."""

import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainkit.base import console
from trainkit.base.errors import TrainkitError, explain
from trainkit.base.process import exit_fast, on_stdin_closed, tune_allocator
from trainkit.base.signals import StopSignals
from trainkit.launch.rendezvous import PLAN, PLAN_WAIT, torchrun_store

if TYPE_CHECKING:
    from torch.distributed import Store


def follow(store: "Store | None" = None) -> int:
    """Train as one rank, and return the exit status. Only rank 0 reports errors that all ranks see."""
    console.mute()
    with StopSignals() as signals:
        from trainkit.training.logger import Diverged
        from trainkit.training.ranks import Ranks

        ranks = Ranks.from_environment()
        try:
            with ranks.detecting_lost_ranks():
                store = store or torchrun_store()
                store.wait([PLAN], PLAN_WAIT)
                plan = json.loads(store.get(PLAN))
            if plan:
                _train(plan, store, signals)
        except Diverged:
            return 1
        except (TrainkitError, OSError) as error:
            print(f"error: rank {ranks.rank}: {explain(error)}", file=sys.stderr, flush=True)
            return 1
    return 0


def _train(plan: dict[str, Any], store: "Store", signals: StopSignals) -> None:
    from trainkit.config.load import load_config
    from trainkit.experiment.build import build_experiment
    from trainkit.experiment.inputs import inputs_of
    from trainkit.launch.attempt import Attempt
    from trainkit.runs.folder import RunFolder
    from trainkit.training.ranks import Ranks

    run = RunFolder(Path(plan["run_dir"]))
    if not run.manifest:
        raise TrainkitError(
            f"Cannot see the run folder {run.path}. All machines need it at one path, on a shared disk."
        )
    config = load_config(plan["config"])
    experiment = build_experiment(inputs_of(run, config, refuse_edits=False))
    checkpoint = run.store.find(plan["generation"]) if plan["generation"] else None
    attempt = Attempt(experiment, Ranks.from_environment(), checkpoint, plan["stop_at"])
    with attempt.runtime.applied(), attempt.runtime.ranks.connected(store, attempt.runtime.device):
        attempt.train(None, signals)


def _exit_with_rank_0() -> None:
    os.write(2, f"error: rank {os.environ['RANK']}: rank 0 has died. `trainkit resume` continues the run.\n".encode())
    os._exit(1)


if __name__ == "__main__":
    on_stdin_closed(_exit_with_rank_0)
    with StopSignals():  # a scheduler signals every process, and rank 0 tells the others to stop
        import torch.distributed

        tune_allocator()
        exit_fast(follow(torch.distributed.FileStore(sys.argv[1], -1)))
