import pytest

import trainkit
from trainkit.runs.folder import RunFolder


def test_tensorboard_shows_one_value_a_step_across_a_rollback(tiny, cli):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run_dir = trainkit.train(tiny, ["train.tensorboard=true"], stop_at=14).run_dir
    cli("rollback", "--to", 10)
    trainkit.resume(None, ["optim.lr=0.1"])
    events = EventAccumulator(str(run_dir / "tensorboard")).Reload()
    expected = [(row["step"], pytest.approx(row["loss"])) for row in RunFolder(run_dir).metrics()]
    assert [(event.step, event.value) for event in events.Scalars("loss")] == expected
