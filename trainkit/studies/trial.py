"""One trial of a sweep, as a process. It pauses when its stdin closes: the sweep is stopping, or has died."""

import json
import signal
import sys

from trainkit.base.errors import TrainkitError, explain
from trainkit.base.process import exit_fast, on_stdin_closed, prepare_streams, tune_allocator
from trainkit.launch.resume import resume
from trainkit.launch.start import train

if __name__ == "__main__":
    on_stdin_closed(lambda: signal.raise_signal(signal.SIGTERM))
    prepare_streams()
    tune_allocator()
    work = json.loads(sys.argv[1])
    try:
        resume(work["run"]) if work["run"] else train(work["config"], runs=work["root"])
    except (TrainkitError, OSError) as error:
        print(explain(error))
        exit_fast(1)
    exit_fast(0)
