"""One point of a sweep, as a process. When its stdin closes, because the sweep asks or has died, it pauses."""

import json
import os
import signal
import sys
import threading

from trainkit.base.errors import TrainkitError, explain
from trainkit.base.process import leave, tune_allocator
from trainkit.launch.resume import resume
from trainkit.launch.start import train


def _pause_with_the_sweep() -> None:
    os.read(0, 1)
    signal.raise_signal(signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=_pause_with_the_sweep, daemon=True).start()
    tune_allocator()
    work = json.loads(sys.argv[1])
    try:
        resume(work["run"]) if work["run"] else train(work["config"], runs=work["root"])
    except (TrainkitError, OSError) as error:
        print(explain(error))
        leave(1)
    leave(0)
