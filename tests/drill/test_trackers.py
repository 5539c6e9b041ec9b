from tests.helpers import newest_run
from tests.runs.trackers.conftest import no_accounts  # noqa: F401 (a fixture)
from tests.runs.trackers.test_wandb import history, offline_run


def test_only_the_first_rank_sends_and_a_replay_sends_nothing(tiny, cli):
    outcome = cli("run", tiny, "train.wandb=offline", "--nproc", 2)
    assert outcome.err.count("go to W&B") == 1
    assert [step for step, _ in history(offline_run(newest_run().path)[0], "loss")] == list(range(1, 21))
    replay = cli("reproduce", "--json")
    assert replay.json["identical"] and "W&B" not in replay.err
