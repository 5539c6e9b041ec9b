"""The training loop: step, evaluate, save and stop."""

from contextlib import suppress
from dataclasses import replace

from trainkit.training.evaluate import Interrupted, add_sums, eval_remainder, eval_subset, evaluate, figures_of
from trainkit.training.intervals import spread_of_outputs
from trainkit.training.logger import RunLogger
from trainkit.training.state import State
from trainkit.training.step import Trainer


def fit(trainer: Trainer, logger: RunLogger, state: State, stop_at: int | None) -> State:
    """Train from `state` until the run is finished or asked to stop. The returned state has been saved."""
    config = trainer.config.train
    while True:
        logger.poll()
        if not config.refit_steps:  # it trains on its validation set, so a score on that would mean nothing
            state = _evaluate_if_due(trainer, logger, state)
        stopping = state.is_finished(config) or logger.stop_requested or state.step == stop_at
        if stopping or state.is_best or state.is_multiple_of(config.save_every):
            logger.save(state)
        if config.predictions is not False and (state.is_evaluated or (state.step == 0 and state.before)):
            logger.store_predictions(state)
        if stopping:
            return state
        result = trainer.step(state.step)
        state = state.stepped()
        logger.stepped(state, result)


def _evaluate_if_due(trainer: Trainer, logger: RunLogger, state: State) -> State:
    config = trainer.config.train
    with suppress(Interrupted):  # an interrupted evaluation is repeated when the run resumes
        if (
            (trainer.config.model.pretrained or trainer.task.evaluates_at_start)
            and state.step == 0
            and not state.before
        ):
            state = _score_at_start(trainer, logger, state)
        if not state.is_evaluated and (state.is_multiple_of(config.eval_every) or state.is_at_end(config)):
            state = _score_subset(trainer, logger, state)
        if state.is_at_end(config) and not state.covers_all:
            state = _score_remainder(trainer, logger, state)
    return state


def _score_at_start(trainer: Trainer, logger: RunLogger, state: State) -> State:
    """The model as it starts. It is not saved, so it cannot become the best checkpoint."""
    task, config = trainer.task, trainer.config.train
    examples = eval_subset(task, config)
    with logger.evaluation(len(examples)) as before_batch:
        sums = evaluate(task, trainer.model, examples, config, trainer.runtime, before_batch)
        metrics = figures_of(task, sums)
        logger.evaluated(replace(state, metrics=metrics))
    logger.store_base_answers(task.answers(sums))
    if not (task.keeps_outputs and "examples" in sums):
        return replace(state, before=metrics)
    spread = spread_of_outputs(task, sums, sums["examples"])
    return replace(state, before=metrics, before_intervals=spread.intervals(metrics, task))


def _score_subset(trainer: Trainer, logger: RunLogger, state: State) -> State:
    task, config = trainer.task, trainer.config.train
    examples = eval_subset(task, config)
    with logger.evaluation(len(examples)) as before_batch:
        sums = evaluate(task, trainer.model, examples, config, trainer.runtime, before_batch)
        task.calibration = task.fit_calibration(sums)
        state = state.scored(task, sums, config.metric, covers_all=len(examples) == task.val_size)
        logger.evaluated(state)
    return state


def _score_remainder(trainer: Trainer, logger: RunLogger, state: State) -> State:
    task, config = trainer.task, trainer.config.train
    examples = eval_remainder(task, config)
    with logger.evaluation(len(examples) if state.sums else task.val_size) as before_batch:
        subset = state.sums or evaluate(
            task, trainer.model, eval_subset(task, config), config, trainer.runtime, before_batch
        )
        sums = add_sums(subset, evaluate(task, trainer.model, examples, config, trainer.runtime, before_batch))
        state = state.measured(task, sums, covers_all=True)
        logger.evaluated(state)
    return state
