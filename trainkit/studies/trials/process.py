"""One trial of a sweep, as a process. It pauses when its stdin closes: the sweep is stopping, or has died."""

import json
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from trainkit.base import console
from trainkit.base.errors import TrainkitError, explain
from trainkit.base.process import exit_fast, on_stdin_closed, prepare_streams, tune_allocator
from trainkit.config.load import load_config
from trainkit.launch.rendezvous import Rendezvous
from trainkit.launch.resume import resume
from trainkit.launch.start import start


def work_on(description: str) -> None:
    work = json.loads(description)
    sys.argv = work["argv"]  # so that the run records the command that the user typed
    if work["run"]:
        resume(work["run"], stop_at=work["stop_at"])
        return

    from trainkit.experiment.inputs import new_inputs

    root = Path(work["root"])
    read_from = [Path(file) for file in work["config_files"]]
    with Rendezvous(1) as rendezvous, console.transcript() as transcript:
        inputs = new_inputs(load_config(work["config"]), root)
        start(inputs, rendezvous, transcript, root, work["stop_at"], read_from=read_from)


def run_as_trial(work: Callable[[], int | None]) -> NoReturn:
    """`work` may return an exit status. A failure's cause is the last line printed."""
    on_stdin_closed(lambda: signal.raise_signal(signal.SIGTERM))
    prepare_streams()
    tune_allocator()
    try:
        status = work()
    except (TrainkitError, OSError) as error:
        print(explain(error))
        exit_fast(1)
    exit_fast(status or 0)


if __name__ == "__main__":
    run_as_trial(lambda: work_on(sys.argv[1]))
