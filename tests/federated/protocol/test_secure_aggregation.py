import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import trainkit
from tests.federated.conftest import SITES, join, state_of, train_sites
from tests.helpers import flip_byte, newest_run, wait_for
from trainkit.federated.protocol import secure_aggregation
from trainkit.federated.protocol.secure_aggregation import Group
from trainkit.runs.folder import RunFolder
from trainkit.runs.rounds import RoundFolder
from trainkit.training.tensor_files import read_arrays
from trainkit.web.framing import unpack

SECURE = ["federated.secure_aggregation=true"]
FILES = "federated.site_paths=north.csv,south.csv,east.csv"


def weights_of(run):
    return load_file(RunFolder(Path(run)).store.current().path / "model.safetensors")


def looks_random(words):
    """An update in fixed point has only small values. Half of all uniform ones are beyond 2**30."""
    return 0.3 < np.mean(np.abs(words.view(np.int32).astype(np.int64)) > 2**30) < 0.7


def test_masks_cancel_only_in_the_whole_sum_and_in_one_context():
    private = {name: secure_aggregation.new_private_key() for name in "abcd"}
    keys = {name: secure_aggregation.public_key(key) for name, key in private.items()}
    differences = np.random.default_rng(0).standard_normal((4, 5000)).astype(np.float32) / 10
    shares = [0.1, 0.2, 0.3, 0.4]

    def update(n, context="round 0"):
        return secure_aggregation.masked(differences[n], shares[n], "abcd"[n], private["abcd"[n]], keys, context)

    updates = list(map(update, range(4)))
    np.testing.assert_allclose(
        secure_aggregation.unmasked_mean(updates),
        shares @ differences.astype(float),
        atol=2 / secure_aggregation.SCALE,
        rtol=0,
    )
    assert all(looks_random(sum(masked["masked"] for masked in updates[:count])) for count in (1, 2, 3))
    assert looks_random(update(0, "round 1")["masked"] - updates[0]["masked"])
    for wrong in (updates[:3], [*updates[:3], update(3, "round 1")]):
        with pytest.raises(secure_aggregation.MasksDiffer):
            secure_aggregation.unmasked_mean(wrong)
    with pytest.raises(trainkit.TrainkitError, match="diverged"):
        secure_aggregation.masked(np.float32([np.nan]), 0.5, "a", private["a"], keys, "")


def test_a_round_equals_the_plain_mean_and_aggregate_checks_it(plants, cli):
    plain, secure = (trainkit.train(plants, [FILES, "federated.rounds=1", *more]) for more in ([], SECURE))
    torch.testing.assert_close(weights_of(secure), weights_of(plain), atol=2 / secure_aggregation.SCALE, rtol=0)
    assert cli("aggregate", secure.run_dir).out.count("masked") == 3
    flip_byte(secure.run_dir / "rounds/00000/1.safetensors")
    assert "1.safetensors" in cli("aggregate", secure.run_dir, status=1).err


def test_a_round_waits_for_a_missing_site_until_the_owner_goes_on_without_it(hub, plants, cli, monkeypatch):
    monkeypatch.setattr("trainkit.federated.coordinator.watcher.LONG_WAIT", 0.1)
    shutil.copy("sample.csv", "west.csv")
    hub.start(plants, [*SECURE, "federated.sites=north,south,east,west"])
    train_sites(hub, [*SITES, "west"], rounds=1)
    train_sites(hub, SITES, rounds=1, waits=False)
    wait_for(lambda: "round 1 waits for 'west'\n" in (newest_run().path / "log.txt").read_text())
    assert "waits for west" in cli("aggregate", "--round", 1, status=2).err
    assert "federated.sites=north,south,east" in cli("job", "revoke", "--name", "west", "--url", hub.url).out
    assert "3 sites or more" in cli("resume", hub.job, "federated.sites=north,south", status=2).err
    cli("resume", hub.job, "federated.sites=north,south,east")
    train_sites(hub)
    assert "invite another" in cli("job", "revoke", "--name", "east", "--url", hub.url).out
    run = newest_run()
    assert [len(RoundFolder.of(run.path, n).record()["updates"]) for n in range(4)] == [4, 3, 3, 3]
    abandoned = [
        [read_arrays(path)["masked"] for path in folder.glob("*.safetensors")]
        for folder in run.path.glob("rounds/set-aside/*")
    ]
    assert abandoned and all(looks_random(sum(updates)) for updates in abandoned)
    assert run.store.current().result()["val_acc"] > 0.9 and cli("aggregate", "--round", 1, "--json").json["confirmed"]


def masked_words(remote, turn):
    remote.catch_up(turn["round"], turn["weights"])
    made = remote.make_message(turn)
    return made and np.frombuffer(unpack(made[0])[1], "<u4")


def test_a_restored_state_folder_never_gets_the_same_mask_again(hub, plants):
    hub.start(plants, SECURE)
    train_sites(hub, rounds=1)
    folder = state_of("north")
    shutil.copytree(folder, "backup")
    with join(hub, "north") as (remote, _):
        first = masked_words(remote, turn := remote.next_turn())
        assert np.array_equal(masked_words(remote, turn), first)
        remote.site.forget_update()
        assert masked_words(remote, turn) is None
    shutil.rmtree(folder)
    shutil.copytree("backup", folder)
    with join(hub, "north") as (remote, _):
        with pytest.raises(trainkit.TrainkitError, match="Nothing was sent"):
            masked_words(remote, turn)  # as a coordinator would that wants the old masks
        assert looks_random(masked_words(remote, remote.next_turn()) - first)
    train_sites(hub)
    assert newest_run().state == "completed"


def test_a_site_sends_nothing_to_a_group_that_would_expose_it(hub, plants):
    hub.start(plants, SECURE)
    with join(hub, "north") as (remote, _):
        own = remote.site.claims
        first, second = (
            {**own, "key": secure_aggregation.public_key(secure_aggregation.new_private_key())} for _ in range(2)
        )
        for group in (
            Group({"north": own, "a": first}, None, 0),
            Group({"north": own, "a": first, "b": first}, None, 0),
            Group({"north": own | {"examples": 10**6}, "a": first, "b": second}, None, 0),
            Group({"north": own, "a": first, "b": second}, 1, 0),
            None,
        ):
            with pytest.raises(trainkit.TrainkitError, match="Nothing was sent"):
                remote.site.check_group(group)
        with pytest.raises(trainkit.InputError, match="already training"), join(hub, "north"):
            pass


def test_after_a_rollback_the_sites_go_on_with_new_masks(hub, plants, cli):
    hub.start(plants, SECURE)
    train_sites(hub, rounds=2)
    cli("rollback", "--to", 1)
    cli("resume")
    assert train_sites(hub)[0].status == "done"
    run = newest_run()
    undone, redone = (
        sorted(run.path.glob(f"rounds/{where}/*.safetensors")) for where in ("set-aside/00001-*", "00001")
    )
    assert all(looks_random(read_arrays(a)["masked"] - read_arrays(b)["masked"]) for a in undone for b in redone)
    assert len(undone) == len(redone) == 3
