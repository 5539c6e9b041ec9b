"""`trainkit volunteer`: ask for a turn, train, send the update, and repeat until the job is done."""

import json
import math
import re
import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from trainkit.base import units
from trainkit.base.console import Progress, printable, say
from trainkit.base.errors import InputError, TrainkitError
from trainkit.federated.client.connection import Client
from trainkit.federated.local_training import Volunteer
from trainkit.federated.protocol.shards import Shard
from trainkit.federated.protocol.updates import applied, decoded, encoded, vector_sha256
from trainkit.federated.protocol.weights import Arrays
from trainkit.federated.protocol.wire import Refusal
from trainkit.federated.rounds.calibration import Calibration
from trainkit.web.framing import pack, unpack

MAX_REFUSALS = 5  # in a row
PATIENCE = 10.0  # seconds that the coordinator may hold a request for a turn


class RemoteVolunteer:
    """`build` makes a volunteer from a job's recipe."""

    def __init__(
        self, client: Client, job: dict[str, Any], user: str, build: Callable[[dict[str, Any]], Volunteer]
    ) -> None:
        self.status = job["status"]
        self.bytes_sent = 0
        self.bytes_received = 0
        self._client = client
        self._job_path = ("jobs", job["id"])
        self.user = user
        self._build = build
        self.last_round = math.inf  # after which it takes no turn
        self._id = secrets.token_hex(8)
        self._shard: tuple[int, Shard] | None = None  # the one that it has downloaded, with its number
        self._calibration: Calibration | None = None  # of the weights, in a private job
        self._build_volunteer()
        self._weights = self._volunteer.current_weights()  # if they are the job's initial ones, they need no download
        self._sha256 = vector_sha256(self._weights)

    def receipts(self) -> Iterator[dict[str, Any]]:
        """Yield each signed receipt, until the job is done or cancelled. A turn left unused is given back."""
        refusals = 0
        self._client.patience = math.inf
        try:
            while turn := self.next_turn():
                try:
                    with self._sending_heartbeats(turn):
                        receipt = self._train_turn(turn)
                    if receipt:
                        refusals = 0
                        self.status = receipt["receipt"]["status"]
                        yield receipt
                except Refusal as refusal:
                    if refusal.status not in (400, 401, 409):
                        raise
                    say(f"round {turn['round']}  not counted. {refusal}")
                    if refusal.status == 400:
                        refusals += 1
                    if refusals == MAX_REFUSALS:
                        raise TrainkitError(
                            f"{refusals} updates in a row were refused. Tell the job's owner."
                        ) from None
        finally:
            self._client.patience = 0
            with suppress(TrainkitError):
                self._client.request("DELETE", *self._job_path, "turns", self._id, timeout=3)

    def finish_round(self) -> None:
        """Stay for as long as the round of its last update may need it."""

    def own_results(self) -> dict[str, Any]:
        """What only this volunteer knows of the job's model."""
        return {}

    def next_turn(self) -> dict[str, Any] | None:
        turn_request: dict[str, Any] = {
            "volunteer": self._id,
            "user": self.user,
            "holds": self._shard and self._shard[0],
            "patience": 1,
            "heartbeats": True,
        }
        reported = None
        while True:
            try:
                turn: dict[str, Any] = self._client.json(
                    "POST", *self._job_path, "turns", json=turn_request | self._claims(), timeout=PATIENCE + 30
                )
            except Refusal as refusal:
                error_class = InputError if refusal.status in (400, 401) else TrainkitError
                raise error_class(str(refusal)) from None
            self.status = turn["status"]
            if turn["round"] > self.last_round:
                return None
            if "ticket" in turn:
                return turn
            if self.status in ("done", "cancelled"):
                return None
            situation = (turn["round"], self.status, re.sub(r"\d+", "", turn["wait"]))  # a countdown is no news
            if situation != reported:
                reported = situation
                say(f"round {turn['round']}  waiting. {printable(turn['wait'])}")
            turn_request["patience"] = PATIENCE

    def catch_up(self, round_number: int, sha256: str | None) -> bool:
        """Fetch a round's weights, step by step if the job has steps. False if that round has closed meanwhile."""
        while self._sha256 != sha256:
            header, payload = unpack(self._download("weights", params={"have": self._sha256}))
            if header["form"] != "same":
                update = decoded(self._volunteer.spec, header["form"], payload, ("float32", "int8", "sparse"))
                self._weights = applied(update, self._weights)
            self._sha256 = header["sha256"]
            self._calibration = header.get("calibration")
            if header["round"] >= round_number or header["form"] == "float32":
                break
        return self._sha256 == sha256

    def make_message(self, turn: dict[str, Any]) -> tuple[bytes, str] | None:
        """The packed update, and what to print of it. None gives up the turn."""
        if self._shard is None or self._shard[0] != turn["shard"]:
            self._shard = turn["shard"], Shard.unpacked(self._download("shards", turn["shard"]))
        with Progress(f"round {turn['round']}", self._volunteer.steps) as progress:
            update, loss = self._volunteer.train(
                self._weights, turn["round"], self._shard[1], turn["seed"], lambda: progress.advance(1)
            )
        return self._packed(turn, update), f"loss {loss:.4f}"

    def _build_volunteer(self) -> None:
        recipe = self._client.json("GET", *self._job_path, "recipe")
        self._volunteer = self._build(recipe)
        self._recipe_id = recipe["id"]
        self._shard = None

    @contextmanager
    def _sending_heartbeats(self, turn: dict[str, Any]) -> Iterator[None]:
        """From a thread, since one step or one download may take longer than the coordinator waits."""
        ended = threading.Event()
        body = {"round": turn["round"], "task_id": turn["ticket"]["task_id"], "shard": turn["shard"]}

        def send() -> None:
            while not ended.wait(turn["heartbeat_every"]):
                self._client.notify(*self._job_path, "turns", self._id, "heartbeat", json=body)

        threading.Thread(target=send, name="trainkit-heartbeat", daemon=True).start()
        try:
            yield
        finally:
            ended.set()

    def _train_turn(self, turn: dict[str, Any]) -> dict[str, Any] | None:
        if self._recipe_id != turn["recipe"]:
            say("The job's config has changed. Starting again with the new one.")
            self._build_volunteer()
            return None  # a site now has a new nonce, and needs a turn with that in its group
        if not self.catch_up(turn["round"], turn["weights"]):
            return None
        made = self.make_message(turn)
        if made is None:
            return None
        message, outcome = made
        headers = {"x-ticket": json.dumps(turn["ticket"]), "x-sig": turn["sig"]}
        self.bytes_sent += len(message)
        try:
            receipt: dict[str, Any] = self._client.json(
                "POST", *self._job_path, "submit", headers=headers, content=message
            )
        except Refusal as refusal:
            self._end_turn(refusal)
            raise
        self._end_turn(None)
        val_loss = receipt["receipt"]["val_loss"]
        scored = "" if val_loss is None else f"  val_loss {val_loss:.4f}"
        sent = units.size(len(message))
        signature = printable(receipt["sig"][:12])
        say(f"round {turn['round']}  {outcome}{scored}  sent {sent}  receipt {signature}")
        return receipt

    def _claims(self) -> dict[str, Any]:
        """What a request for a turn says of this volunteer's own data."""
        return {}

    def _packed(self, turn: dict[str, Any], update: Arrays) -> bytes:
        form, parts = encoded(update, self._volunteer.rules.compress)
        return pack({"round": turn["round"], "base": self._sha256, "form": form}, *parts)

    def _end_turn(self, refusal: Refusal | None) -> None:
        self._volunteer.end_turn(was_accepted=refusal is None)

    def _download(self, *path: object, **options: Any) -> bytes:
        response = self._client.request("GET", *self._job_path, *path, **options)
        self.bytes_received += response.num_bytes_downloaded
        return response.content
