"""One point of a sweep, as a process. When its stdin closes, because the sweep asks or has died, it pauses."""

import json
import signal
import sys

from trainkit.base.errors import TrainkitError, explain
from trainkit.base.process import leave, prepare_streams, tune_allocator, when_parent_goes
from trainkit.launch.resume import resume
from trainkit.launch.start import train

if __name__ == "__main__":
    when_parent_goes(lambda: signal.raise_signal(signal.SIGTERM))
    prepare_streams()
    tune_allocator()
    work = json.loads(sys.argv[1])
    try:
        resume(work["run"]) if work["run"] else train(work["config"], runs=work["root"])
    except (TrainkitError, OSError) as error:
        print(explain(error))
        leave(1)
    leave(0)
