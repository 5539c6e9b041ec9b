"""Starting a run. All that can be refused is refused before its folder is made."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from trainkit.base import console
from trainkit.base.hashing import sha256_bytes, sha256_file
from trainkit.base.signals import StopSignals
from trainkit.config.changes import overridden
from trainkit.config.load import ConfigSource, Overrides, load_config
from trainkit.launch.cluster import Cluster, is_follower
from trainkit.launch.result import Result
from trainkit.runs.create import create_run
from trainkit.runs.folder import LOG
from trainkit.runs.locate import PathLike, runs_root
from trainkit.runs.run import RunWriter


def train(
    config: ConfigSource,
    overrides: Overrides = (),
    *,
    runs: PathLike | None = None,
    stop_at: int | None = None,
    nproc: int = 1,
) -> Result:
    """What `trainkit run` does. `config` is a YAML file or a dict; `overrides` is ["optim.lr=3e-4"] or a dict.

    Under torchrun only rank 0 returns: the others exit when their part is done.
    """
    leave_if_follower()
    with Cluster(nproc) as cluster, console.transcript() as transcript:
        checked = load_config(config, overrides)

        from trainkit.data.sources import gather_all
        from trainkit.launch import run_data
        from trainkit.launch.experiment import build_experiment

        sources = gather_all(checked.data)
        experiment = build_experiment(checked, sources)

        from trainkit.launch.attempt import Attempt

        attempt = Attempt(experiment, cluster.ranks, None, stop_at)
        contents = run_data.keepsakes(sources) | {
            f"data/{name}": data for name, data in experiment.companions.files.items()
        }
        manifest = {
            "kind": "train",
            "parameters": experiment.parameters,
            "data": {
                "revision": experiment.companions.dataset_revision,
                **experiment.facts,
                **run_data.summary(sources),
            },
            "binding": asdict(experiment.binding),
            "copies": {name: _sha256(content) for name, content in contents.items()},
            "attempts": [],
        }
        resolved = experiment.config.to_dict()
        with StopSignals() as signals:
            path = create_run(runs_root(runs), checked.name, checked.seed, resolved, manifest, contents)
            transcript.attach(path / LOG)
            console.say(f"run    {path.name}")
            with RunWriter(path) as run:
                return attempt.lead(run, cluster, signals, overridden(overrides, resolved))


def dry_run(config: ConfigSource, overrides: Overrides = (), nproc: int = 1) -> dict[str, Any]:
    """What a run would be: its resolved config, the sizes of its data and model, and the memory to expect."""
    checked = load_config(config, overrides)

    from trainkit.data.sources import gather_all
    from trainkit.launch.experiment import build_experiment

    experiment = build_experiment(checked, gather_all(checked.data))

    from trainkit.launch.memory import expected_memory
    from trainkit.training.runtime import Runtime

    runtime, train = Runtime.choose(experiment.config, Cluster(nproc).ranks), experiment.config.train
    return {
        "config": experiment.config.to_dict(),
        "data": experiment.facts,
        "description": experiment.description,
        "epochs": round((train.steps or 0) * train.batch / experiment.task.train_size, 2),
        "parameters": experiment.parameters,
        "memory": expected_memory(experiment, runtime),
        **runtime.describe(),
    }


def prepare(config: ConfigSource, overrides: Overrides = ()) -> dict[str, Any]:
    """Download and tokenize ahead of a run, and say where the results are. It does not load torch."""
    checked = load_config(config, overrides)

    from trainkit.data.sources import gather_all
    from trainkit.data.tokenizer import FILE
    from trainkit.launch.experiment import checked_corpus, corpus_facts

    corpus = checked_corpus(checked, gather_all(checked.data))
    places = {"train_bin": corpus.train.tokens.path, "val_bin": corpus.val.tokens.path}
    if checked.data.kind == "text":
        places["tokenizer"] = corpus.train.tokens.path.with_name(FILE)
    return corpus_facts(corpus) | {name: str(path) for name, path in places.items()}


def leave_if_follower() -> None:
    if is_follower():
        from trainkit.launch.follower import follow

        raise SystemExit(follow())


def _sha256(content: Path | bytes) -> str:
    return sha256_file(content) if isinstance(content, Path) else sha256_bytes(content)
