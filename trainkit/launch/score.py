"""Scoring a checkpoint on the whole validation set, on the test set, or on other data."""

from pathlib import Path
from typing import Any

from trainkit.base.console import Progress
from trainkit.base.errors import InputError
from trainkit.config.changes import overridden
from trainkit.config.load import Overrides, absolute, load_config
from trainkit.config.schema import Config
from trainkit.data.corpus import Corpus, prepare_corpus, prepare_other
from trainkit.data.sources import gather
from trainkit.launch.resume import config_for
from trainkit.launch.run_data import sources_of
from trainkit.launch.trained import LanguageModel, choose_trained, load
from trainkit.runs.folder import CONFIG
from trainkit.runs.locate import PathLike
from trainkit.training.evaluate import Sums, added, evaluate, fixed_part, remainder
from trainkit.training.language import LanguageTask
from trainkit.training.ranks import Ranks
from trainkit.training.runtime import Runtime


def score(
    run: PathLike | None, overrides: Overrides, runs: PathLike | None, checkpoint: str, split: str, data: str | None
) -> dict[str, Any]:
    folder = choose_trained(run, runs)
    named = overridden(overrides, {})
    config = config_for(
        folder, load_config(folder.path / CONFIG).to_dict(), overrides, ["data.encoding"] if data else []
    )
    if data and "data.encoding" not in named:
        config.data.encoding = None  # it described the run's own files
    if "device" not in named and config.device != "cpu":
        config.device = "auto"  # the run may have come from a machine with other devices
    runtime = Runtime.choose(config, Ranks())
    loaded = load(folder.path, checkpoint, device=str(runtime.device))
    task = LanguageTask(config, _corpus(loaded, config, named, split, data))
    sums: Sums = {}
    with runtime.applied(), Progress("evaluating", task.val_size) as progress:
        for examples in (
            fixed_part(task, config.train),
            remainder(task, config.train),
        ):  # as the last step batched them
            if len(examples):
                sums = added(sums, evaluate(task, loaded.model, examples, config.train, runtime, progress.advance))
    return {
        "run_id": folder.id,
        "run_dir": str(folder.path),
        "state": folder.state,
        "step": loaded.info["step"],
        "split": "other" if data else split,
        **task.figures(sums),
        "weights_sha256": loaded.info["weights_sha256"],
    }


def _corpus(loaded: LanguageModel, config: Config, named: dict[str, Any], split: str, data: str | None) -> Corpus:
    if split == "val" and not data:
        return prepare_corpus(
            config.data, sources_of(loaded.run, config.data, named, refuse_edits=False), loaded.tokenizer
        )
    if data and split == "test":
        raise InputError("Give --data or --split test, not both.")
    location = absolute(data, Path.cwd()) if data else config.data.test_path
    if location is None:
        raise InputError(f"{loaded.run.id} has no data.test_path. Add data.test_path=PATH, or use --data PATH.")
    other = prepare_other(config.data, gather(location, "test_path"), loaded.tokenizer)
    if len(other.tokens) < 2:
        raise InputError(f"{location} has one token, and it takes two to score a prediction.")
    return Corpus(loaded.tokenizer, other, other)
