"""One trial of a sweep, as a process. It pauses when its stdin closes: the sweep is stopping, or has died."""

import json
import signal
import sys
from pathlib import Path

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


if __name__ == "__main__":
    on_stdin_closed(lambda: signal.raise_signal(signal.SIGTERM))
    prepare_streams()
    tune_allocator()
    try:
        work_on(sys.argv[1])
    except (TrainkitError, OSError) as error:
        print(explain(error))
        exit_fast(1)
    exit_fast(0)
