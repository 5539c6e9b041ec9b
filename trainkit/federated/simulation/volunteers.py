"""A job trained by volunteers in this process, through the same checks, ledger and rounds as real ones.

Their optimizers' state is saved with each checkpoint, and a round that was cut short is trained again from its start.
Updates that it already holds are then sent a second time, and count once. So a kill does not change the result.
"""

import statistics
from collections.abc import Callable
from pathlib import Path

import safetensors.torch
from torch import Tensor

from trainkit.base.console import Progress, say
from trainkit.base.hashing import sha256_json
from trainkit.federated.local_training import LocalTrainer, Volunteer
from trainkit.federated.protocol import shards
from trainkit.federated.protocol.shards import seed_of
from trainkit.federated.protocol.tickets import Assignment, TaskTicket
from trainkit.federated.protocol.weights import Arrays
from trainkit.federated.rounds.job import Job
from trainkit.training.logger import Diverged
from trainkit.training.step import fresh_model
from trainkit.training.tensor_files import write_tensors

STATES = "volunteers.safetensors"


class Simulation:
    def __init__(self, job: Job, volunteers: list[Volunteer] | None = None) -> None:
        self._job = job
        self._turns = job.rules.k
        setup = job.setup
        self._volunteers = volunteers or [
            Volunteer(LocalTrainer(setup.task, fresh_model(setup.task, setup.config.seed), setup.config, setup.runtime))
            for _ in range(job.rules.volunteers)
        ]
        self._shards: dict[int, tuple[int, shards.Shard]] = {}  # each volunteer's shard, with its number
        path = job.state.checkpoint.path / STATES
        if path.exists():
            states = safetensors.torch.load_file(path)
            for number, volunteer in enumerate(self._volunteers):
                prefix = f"{number}."
                own = {name.removeprefix(prefix): tensor for name, tensor in states.items() if name.startswith(prefix)}
                volunteer.restore(own)
        elif job.state.round:
            say("note   No local volunteers made this checkpoint, so their optimizer state is reset.")

    def run_round(self, progress: Progress, after_step: Callable[[], None]) -> None:
        """`after_step` may raise to stop, or may close the round."""
        job = self._job
        losses = []
        state = self._job.state
        for slot in range(self._turns):
            turn = state.round * self._turns + slot
            number = turn % len(self._volunteers)
            shard = turn % job.rules.shards
            volunteer = self._volunteers[number]
            ticket = self._ticket(slot, number, shard)
            if job.is_full and not job.ledger.find(ticket.task_id):  # real volunteers had begun the round
                continue
            progress.update(state.round, str(ticket.user))
            update, loss = self._train(number, shard, slot // job.rules.shards, after_step)
            if job.state.round != state.round:
                return
            entry = job.ledger.find(ticket.task_id) or job.submit(ticket, update.copy)
            volunteer.end_turn("file" in entry)
            losses.append(loss)
            if "refusal" in entry:
                say(f"round {state.round}  {ticket.user} is refused. {entry['refusal']}")
        if not job.state.accepted:
            raise Diverged(
                f"Round {state.round} diverged: every update failed the checks, so it was not saved. "
                f"Resume with a lower optim.lr (it is {job.setup.config.optim.lr:g})."
            )
        row = {"loss": statistics.fmean(losses)} if losses and not job.rules.protects_records else {}
        job.close("k" if job.is_full else "all have had their turn", row, self._save)
        job.run.set_status(**row)

    def _train(self, number: int, shard: int, repeat: int, after_step: Callable[[], None]) -> tuple[Arrays, float]:
        current = self._job.state
        seed = seed_of(self._job.setup.config, shard, repeat)
        return self._volunteers[number].train(
            current.weights, current.round, self._shard(number, shard), seed, after_step
        )

    def _ticket(self, slot: int, number: int, shard: int) -> TaskTicket:
        """The same turn under the same recipe is the same ticket."""
        job = self._job
        config = self._job.setup.config
        recipe = sha256_json([config.optim.to_dict(), config.train.batch, job.rules.local_steps, job.rollbacks])[:8]
        assignment = Assignment(
            round=job.state.round, shard=shard, volunteer=f"local-{number}", rollbacks=job.rollbacks
        )
        task_id = f"local-{job.state.checkpoint.sequence}-{slot}-{recipe}"
        return TaskTicket(task_id=task_id, user=f"volunteer {number + 1}", dealt=assignment)

    def _shard(self, volunteer: int, number: int) -> shards.Shard:
        if volunteer not in self._shards or self._shards[volunteer][0] != number:
            self._shards[volunteer] = number, shards.cut(self._job.setup.prepared, self._job.setup.config, number)
        return self._shards[volunteer][1]

    def _save(self, folder: Path) -> None:
        states: dict[str, Tensor] = {}
        for number, volunteer in enumerate(self._volunteers):
            states |= {f"{number}.{name}": tensor for name, tensor in volunteer.state().items()}
        write_tensors(folder / STATES, states)
