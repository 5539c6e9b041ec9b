"""A second copy of the metrics, as TensorBoard events in the run's tensorboard/ folder."""

import importlib.util
import time
from pathlib import Path
from typing import Self

from trainkit.base.errors import InputError
from trainkit.runs.metrics_log import Row


def require_tensorboard() -> None:
    if importlib.util.find_spec("tensorboard") is None:
        raise InputError("train.tensorboard needs the package tensorboard. Install it: pip install tensorboard")


class Events:
    def __init__(self, run_dir: Path, first_step: int) -> None:
        from tensorboard.compat.proto import event_pb2, summary_pb2
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._event, self._summary = event_pb2.Event, summary_pb2.Summary
        self._writer = EventFileWriter(str(run_dir / "tensorboard"), flush_secs=5)
        # TensorBoard drops what earlier attempts logged from the step of a START on.
        start = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        self._writer.add_event(self._event(wall_time=time.time(), step=first_step + 1, session_log=start))

    def add(self, rows: list[Row]) -> None:
        for row in rows:
            logged = {name: value for name, value in row.items() if name not in ("step", "t") and value is not None}
            values = [{"tag": name, "simple_value": value} for name, value in logged.items()]
            summary = self._summary(value=values)
            self._writer.add_event(self._event(wall_time=time.time(), step=row["step"], summary=summary))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._writer.close()
