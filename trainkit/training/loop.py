"""The training loop: step, evaluate, save and stop, in plain sight."""

from contextlib import suppress
from dataclasses import replace

from trainkit.training.evaluate import Interrupted, added, evaluate, fixed_part, remainder
from trainkit.training.journal import Journal
from trainkit.training.state import State
from trainkit.training.step import Trainer


def fit(trainer: Trainer, journal: Journal, state: State, stop_at: int | None) -> State:
    """Train from `state` until the run is finished or asked to stop. The state returned is on the disk."""
    config = trainer.config.train
    while True:
        journal.check_in()
        with suppress(Interrupted):  # whatever is left undone is still due when the run resumes
            if not state.is_evaluated and (state.is_multiple_of(config.eval_every) or state.is_at_end(config)):
                state = _score_fixed_part(trainer, journal, state)
            if state.is_at_end(config) and not state.covers_all:
                state = _score_remainder(trainer, journal, state)
        leaving = state.is_finished(config) or journal.stop_requested or state.step == stop_at
        if leaving or state.is_best or state.is_multiple_of(config.save_every):
            journal.save(state)
        if leaving:
            return state
        result = trainer.step(state.step)
        state = state.stepped()
        journal.stepped(state, result)


def _score_fixed_part(trainer: Trainer, journal: Journal, state: State) -> State:
    task, config = trainer.task, trainer.config.train
    examples = fixed_part(task, config)
    with journal.evaluation(len(examples)) as before_batch:
        sums = evaluate(task, trainer.model, examples, config, trainer.runtime, before_batch)
        state = state.scored(sums, task.figures(sums), covers_all=len(examples) == task.val_size)
        journal.evaluated(state)
        journal.store_predictions(state)
    return state


def _score_remainder(trainer: Trainer, journal: Journal, state: State) -> State:
    task, config = trainer.task, trainer.config.train
    examples = remainder(task, config)
    with journal.evaluation(len(examples)) as before_batch:
        sums = added(state.sums, evaluate(task, trainer.model, examples, config, trainer.runtime, before_batch))
        state = replace(state, sums=sums, figures=task.figures(sums), covers_all=True)
        journal.evaluated(state)
    return state
