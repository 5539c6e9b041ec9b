"""`torchrun --max-restarts` repeats the command `run`, which should then resume the run that it started."""

import os

from trainkit.base.hashing import sha256_json
from trainkit.runs.folder import RunFolder
from trainkit.runs.locate import PathLike, list_runs


def torchrun_launch(config_sha256: str) -> str | None:
    """A hash of torchrun's id and the config. None outside torchrun."""
    run_id = os.environ.get("TORCHELASTIC_RUN_ID")
    return None if run_id is None else sha256_json([run_id, config_sha256])


def restarted_run(launch: str, runs: PathLike | None) -> RunFolder | None:
    """The run that this launch has already started, if there is one.

    Only the machine on which a rank failed counts a restart. So with an id of its own, an unfinished run is enough.
    """
    has_restarted = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)) > 0
    may_have = int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)) > 0 and os.environ["TORCHELASTIC_RUN_ID"] != "none"
    if not (has_restarted or may_have):
        return None
    run = next((run for run in reversed(list_runs(runs)) if run.manifest.get("torchrun_launch") == launch), None)
    return run if run and (has_restarted or run.state != "completed") else None
