"""A site does only what it agreed to."""

import itertools
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

import trainkit
from tests.federated.conftest import SITES, join, site_link, state_of, train_sites
from tests.helpers import REPOSITORY, newest_run
from trainkit.federated.client.connection import Client
from trainkit.federated.client.join import joined
from trainkit.federated.coordinator.site_routes import register_site
from trainkit.federated.protocol.secure_aggregation import MasksDiffer, new_private_key, public_key, unmasked_mean
from trainkit.federated.protocol.updates import decoded
from trainkit.federated.sites.state import SiteState, opened_state
from trainkit.federated.sites.terms import agree, agree_to_peers, fingerprint_of
from trainkit.runs.sites import Sites
from trainkit.web.framing import unpack

SECURE = "federated.secure_aggregation=true"
NOISY = "federated.privacy.epsilon=3"


@pytest.fixture
def coordinator(monkeypatch):
    """Records what sites send, and lets a test change the recipe on its way to them."""

    class Between:
        sent, edit = [], None

    real = Client.json

    def json(client, method, *path, **options):
        if method != "GET":
            Between.sent.append(path[-1])
        reply = real(client, method, *path, **options)
        if path[-1:] == ("recipe",) and Between.edit:
            Between.edit(reply)
        return reply

    monkeypatch.setattr(Client, "json", json)
    return Between


def setting(block, **keys):
    return lambda recipe: (recipe["config"][block] if block else recipe["config"]).update(keys)


def volunteer(cli, hub, *options, status=0):
    return cli("volunteer", site_link(hub, "north"), "--data", "north.csv", *options, status=status)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (setting("data", val_path="south.csv"), "data.val_path"),
        (setting("", **{"data.val_path": "south.csv"}), "data.val_path"),
        (setting("train", eval_examples=1), "train.eval_examples"),
        (setting("", mirror="copy"), "mirror"),
        (setting("federated", site_paths=["south.csv"]), "federated.site_paths"),
        (setting("train", class_weights="balanced"), "to its own data"),
        (lambda recipe: recipe["assets"].clear(), "to its own data"),
    ],
)
def test_a_recipe_may_set_only_listed_keys(hub, plants, cli, coordinator, edit, message):
    hub.start(plants)
    coordinator.edit = edit
    assert message in volunteer(cli, hub, status=1).err and not coordinator.sent


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (setting("data", val_fraction=0.9), "data.val_fraction from 0.2 to 0.9"),
        (setting("optim", lr=1e-30), "optim.lr from 0.03 to 1e-30"),
        (setting("federated", secure_aggregation=False), "secure_aggregation from true to false"),
        (lambda recipe: recipe["assets"].update(extra=""), "the columns, labels or tokenizer"),
    ],
)
def test_the_recipe_is_pinned_on_joining(hub, plants, cli, coordinator, edit, message):
    hub.start(plants, [SECURE])
    with join(hub, "north"):
        coordinator.edit = edit
    assert message in volunteer(cli, hub, status=2).err and not coordinator.sent


def test_a_site_accepts_a_change_by_its_fingerprint_and_more_rounds_without(hub, plants, cli):
    hub.start(plants, ["federated.sites=north"])
    volunteer(cli, hub, "--rounds", 1)
    cli("resume", hub.job, "federated.rounds=5")
    volunteer(cli, hub, "--rounds", 1)
    cli("resume", hub.job, "optim.lr=0.01")
    fingerprint = re.search(r"--fingerprint (\S+)", volunteer(cli, hub, status=2).err)[1]
    volunteer(cli, hub, "--rounds", 1, "--fingerprint", fingerprint)
    assert len(volunteer(cli, hub, "--json").json["receipts"]) == 2


def test_masked_sites_go_on_when_the_job_is_extended_in_mid_round(hub, plants, cli):
    hub.start(plants, [SECURE])
    train_sites(hub, rounds=1)
    with join(hub, "north") as (north, _), join(hub, "south") as (south, _), join(hub, "east") as (east, _):
        for site in (north, south, east):
            site.next_turn()
        next(north.receipts())
        cli("resume", hub.job, "federated.rounds=6")
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda site: list(site.receipts()), (north, south, east)))
    assert (newest_run().state, newest_run().store.current().step) == ("completed", 6)


def test_sites_with_different_recipes_see_different_fingerprints_and_give_a_random_sum(hub, plants, coordinator):
    hub.start(plants, [SECURE])
    with ExitStack() as stack:
        sites = [stack.enter_context(join(hub, "north"))[0]]
        coordinator.edit = setting("optim", lr=1e-30)
        sites += [stack.enter_context(join(hub, name))[0] for name in SITES[1:]]
        for site in sites:
            register_site(hub.coordinator.jobs[hub.job], site.user, site.site.claims)
        updates = []
        for site in sites:
            turn = site.next_turn()
            site.catch_up(0, turn["weights"])
            payload = unpack(site.make_message(turn)[0])[1]
            updates.append(decoded(site.site.volunteer.spec, "masked", payload, ("masked",)))
    assert sites[0].fingerprint != sites[1].fingerprint == sites[2].fingerprint
    with pytest.raises(MasksDiffer):
        unmasked_mean(updates)


@pytest.mark.parametrize(
    ("keys", "options", "message"),
    [
        ([], ["--max-epsilon", 3], "no differential privacy"),
        ([NOISY], ["--max-epsilon", 2.5], "epsilon 3"),
        ([NOISY], ["--require-masks"], "does not mask"),
        ([], ["--fingerprint", "0000"], "not the ones that you expect"),
        ([SECURE], ["--fingerprint", "0000"], "no fingerprint yet"),
    ],
)
def test_a_sites_conditions_are_checked_before_anything_leaves(hub, plants, cli, coordinator, keys, options, message):
    hub.start(plants, keys)
    assert message in volunteer(cli, hub, *options, status=2).err
    assert not coordinator.sent and not Sites(newest_run().path).records


def test_a_site_is_told_when_another_has_a_new_key_or_has_left(hub, plants, capsys):
    hub.start(plants, [SECURE])
    train_sites(hub, rounds=1)
    with join(hub, "north") as (north, _):
        folder = north.site.state.folder
    with opened_state(folder) as state:
        state.peers = state.peers | {"south": "00" * 32, "west": "01" * 32}
        state.save()
    capsys.readouterr()
    with join(hub, "north"):
        said = capsys.readouterr().err
    assert "south has a new key" in said and "west has left the job" in said and "east has" not in said


@pytest.mark.lengthy
def test_sites_can_compare_the_fingerprint_before_they_train(hub, plants, cli, coordinator):
    hub.start(plants, [SECURE, NOISY])
    with join(hub, "south") as (south, _), join(hub, "east") as (east, _):
        for site in (south, east):
            register_site(hub.coordinator.jobs[hub.job], site.user, site.site.claims)
        shown = volunteer(cli, hub, "--show-fingerprint")
        assert shown.out.strip() == south.wait_for_fingerprint()
    assert set(coordinator.sent) == {"turns"}
    for words in ("masked: the coordinator sees only the sum", "epsilon 3", "species from: height, leaves, soil"):
        assert words in shown.err
    train_sites(hub, rounds=1, fingerprint=shown.out, max_epsilon=3, requires_masks=True)
    shutil.rmtree(state_of("east"))
    with join(hub, "east") as (east, _):
        east.next_turn()
    assert "not the ones that you expect" in volunteer(cli, hub, "--fingerprint", shown.out, status=2).err


def test_a_coordinator_cannot_replace_the_other_sites_keys_one_by_one():
    north, south, east, forged, other = (public_key(new_private_key()) for _ in range(5))
    state = SiteState()
    agree_to_peers(state, {}, {"north": north, "south": south, "east": east}, "north")
    agree_to_peers(state, {}, {"north": north, "south": south, "east": forged}, "north")
    for keys in ({"south": other, "east": forged}, {"south": other, "east": east}):
        with pytest.raises(trainkit.InputError, match="could unmask"):
            agree_to_peers(state, {}, keys := {"north": north, **keys}, "north")
    agree(state, {}, keys, fingerprint_of({}, keys))
    agree_to_peers(state, {}, keys, "north")
    assert state.peers == {"south": other, "east": east}


def test_a_state_of_format_1_still_holds_a_job_to_its_protections():
    terms = {"federated.privacy.epsilon": 8.0, "federated.privacy.delta": 1e-5, "federated.privacy.clip": 1.0}
    terms |= {"federated.secure_aggregation": True, "seed": 0, "optim.lr": 0.1}
    with opened_state(shutil.copytree(REPOSITORY / "tests/stored/2/.site", Path("site"))) as state:
        with pytest.raises(trainkit.InputError, match=r"epsilon from 8\.0 to 9"):
            agree(state, terms | {"federated.privacy.epsilon": 9}, {}, None)
        agree(state, terms, {}, None)
        assert state.terms == terms


@pytest.mark.parametrize(
    ("keys", "asks", "are_sent"),
    [([], None, True), ([], False, False), ([SECURE], None, False), ([NOISY], None, False), ([NOISY], True, True)],
)
@pytest.mark.lengthy
def test_scores_leave_a_protected_site_only_if_it_asks(hub, plants, keys, asks, are_sent):
    hub.start(plants, [*keys, "federated.rounds=1", "train.eval_examples=1"])
    sites = train_sites(hub, sends_scores=asks)
    assert all(site.metrics["val_examples"] == site.site.task.val_size > 1 for site in sites)
    assert {bool(record["scores"]["sums"]) for record in Sites(newest_run().path).records.values()} == {are_sent}
    assert ("sites_loss" in newest_run().metrics()[-1]) == are_sent


@pytest.mark.parametrize("keys", [[], [SECURE], ["federated.compress=sparse"]], ids=["plain", "masked", "sparse"])
def test_restarting_every_site_in_every_round_does_not_change_the_weights(hub, plants, keys):
    files = "federated.site_paths=north.csv,south.csv,east.csv"
    unbroken = trainkit.train(plants, [files, *keys], runs="elsewhere")
    hub.start(plants, keys)
    train_sites(hub, rounds=1)
    with join(hub, "south") as (south, _):  # it dies with its update made and not sent
        turn = south.next_turn()
        south.catch_up(turn["round"], turn["weights"])
        south.make_message(turn)
    train_sites(hub, rounds=1)
    with join(hub, "east") as (east, _):  # and this one after sending it
        list(itertools.islice(east.receipts(), 1))
    train_sites(hub)
    assert newest_run().store.current().result()["weights_sha256"] == unbroken.weights_sha256


def test_a_round_waits_for_a_named_site_that_is_away(hub, plants):
    hub.start(plants)
    train_sites(hub, SITES[:2], rounds=1)
    hosted = hub.coordinator.jobs[hub.job]
    assert hosted.job.closes_at == hosted.scheduler.idle_at(hosted.job, 0) == float("inf")
    hosted.set_status("running", {"federated.deadline": 30})
    assert hosted.job.closes_at == hosted.job.state.accepted[0]["ts"] + 30


def test_a_site_with_no_name_is_the_same_site_after_a_restart(hub, plants, cli):
    hub.start(plants, ["federated.sites=null", "federated.k=2", "federated.deadline=600"])
    name = cli("volunteer", hub.link, "--data", "north.csv", "--rounds", 1, "--json").json["user"]
    with joined(hub.link, None, None, [], False, "north.csv") as (again, _):
        asked = {"volunteer": again._id, "examples": 5}
        assert (
            again.user == name
            and "update is in" in again._client.json("POST", *again._job_path, "turns", json=asked)["wait"]
        )
