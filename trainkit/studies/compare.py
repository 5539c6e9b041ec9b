"""Comparing runs: seeds and folds grouped, groups ranked, and their differences tested for significance."""

import itertools
import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from trainkit.base.credentials import masked_value
from trainkit.base.errors import InputError, suggestion
from trainkit.base.hashing import sha256_json
from trainkit.base.student import SIGNIFICANCE
from trainkit.config.changes import changes, flatten, value_at
from trainkit.config.train import TRACKER_KEYS
from trainkit.runs.code_changes import differing_modules, is_whole_repository
from trainkit.runs.folder import RunFolder
from trainkit.runs.metrics import LOSS, ranking_metric, split_direction
from trainkit.runs.sweeps import latest_metric
from trainkit.studies.group import MOST_KEYS, Group, criterion_name, data_key, final_metric, folds_of, shown
from trainkit.studies.moved_files import without_folders
from trainkit.studies.significance import examples_p_value, paired_p_value, welch_p_value

# Keys that do not affect the result. Data paths do not either, as long as the data is the same.
_HIDDEN_KEYS = {"seed", "name", "tags", "notes", "mirror"}
_HIDDEN_KEYS |= {f"data.{key}" for key in ("fold", "sha256", "test_path", "test_labels")}
_HIDDEN_KEYS |= {f"train.{key}" for key in ("keep", "save_every", "sample_tokens", "tensorboard", "stop_past_best")}
_HIDDEN_KEYS |= {f"train.{key}" for key in ("norms_every", *TRACKER_KEYS)}
_DATA_PATH_KEYS = {"data.path", "data.labels", "data.val_path", "data.val_labels"}
_DERIVED_KEYS = {"train.steps", "train.eval_every", "optim.warmup", "optim.adamw_lr", "optim.embedding_lr"}
_DERIVED_KEYS |= {"model.kv_heads", "model.mlp_width", "federated.k", "federated.shards"}
_DERIVED_KEYS |= {"train.eval_replies", "train.eval_examples"}
_TRAINING_KEYS = ("optim.", "federated.", "model.dropout", "train.batch", "train.steps")


@dataclass(frozen=True)
class Comparison:
    metric: str
    higher_is_better: bool
    keys: list[str]
    groups: list[Group]  # the best first
    warnings: list[str]

    @property
    def best(self) -> Group | None:
        """None if no run has finished, or if the first can be compared with no other."""
        return self.groups[0] if self.groups and self.groups[0].verdict == "best" else None

    @property
    def has_unrelated_runs(self) -> bool:
        return len(self.chosen_keys) > MOST_KEYS and any(group.verdict == "not comparable" for group in self.groups)

    @property
    def runs(self) -> list[RunFolder]:
        return [run for group in self.groups for run in group.runs]

    @property
    def chosen_keys(self) -> list[str]:
        return [key for key in self.keys if key not in self.groups[0].derived_keys]

    @property
    def unit(self) -> str:
        return "fold" if self.groups and all(group.folds for group in self.groups) else "seed"

    def best_to_dict(self) -> dict[str, Any] | None:
        """The best group's settings and mean, with the first of its finished runs."""
        if not self.best:
            return None
        run = next(iter(self.best.counted.values()))
        found = {"run_id": run.id, "run_dir": run.path, self.metric: final_metric(run, self.metric)}
        return found | {"settings": self.best.settings, "mean": self.best.mean}

    def to_dict(self) -> dict[str, Any]:
        return {
            "metric": self.metric,
            "higher_is_better": self.higher_is_better,
            "keys": self.keys,
            "best": self.best_to_dict(),
            "groups": [group.to_dict() for group in self.groups],
            "warnings": self.warnings,
        }


def compare(runs: list[RunFolder], rank_by: str) -> Comparison:
    """`rank_by` is as `--metric` gives it."""
    metric = split_direction(rank_by)[0]
    if any(run.state == "completed" and not run.parent for run in runs) and all(
        final_metric(run, metric) is None for run in runs
    ):
        known = {key for run in runs for key in (*run.manifest, *run.status) if key.startswith("val_") or key == "loss"}
        raise InputError(
            f"None of these runs has {metric} among its final figures.{suggestion(metric, known)} "
            f"Choose with --metric: {', '.join(sorted(known))}."
        )
    criterion = ranking_metric(rank_by, [declared for run in runs for declared in run.declared_metrics])
    refits = [run for run in runs if run.parent]
    runs = [run for run in runs if not run.parent] or refits
    code = _code_hashes(runs)
    origins = {run.path: _origin(run) | {"code": code[run.path]} for run in runs}
    varying = [name for name in ("data", "tokenizer", "code") if len({origin[name] for origin in origins.values()}) > 1]
    configs = [settings_of(run, with_data_paths="data" in varying) for run in runs]
    keys = [key for key in dict.fromkeys(key for config in configs for key in config) if _varies(configs, key)]
    keys = [key for key in keys if not _follows_lr(configs, key)]
    if not varying:  # the same files may have been in other folders, as on another machine
        moved = list(map(without_folders, configs))
        keys = [key for key in keys if _varies(moved, key)]
    members: dict[str, Group] = {}
    for run, config in zip(runs, configs, strict=True):
        settings = {key: config.get(key) for key in keys}
        members.setdefault(json.dumps([settings, origins[run.path]]), Group(settings, [], metric)).runs.append(run)
    groups = list(members.values())
    if len({json.dumps(group.settings) for group in groups}) < len(groups):  # one config, on other data or code
        keys += varying
        for group in groups:
            group.settings |= {name: origins[group.runs[0].path][name][:8] for name in varying}
    groups.sort(key=lambda group: _rank(group, criterion.sign))
    derived = _derived_keys(groups, keys)
    for group in groups:
        group.derived_keys = derived
        group.verdict, group.p_value = _verdict(group, groups[0], criterion.sign)
    warnings = _warnings(varying, metric)
    if {group.verdict for group in groups[1:] if group.values} == {"not comparable"}:
        groups[0].verdict = "not comparable"
    if metric == LOSS.name and len({str(_loss_weights(run)) for run in runs}) > 1:
        warnings.append(
            "The class weights differ, and so do the losses that they weight. Use --metric val_auc or val_f1."
        )
    warnings += [f"{run.id} has no figure of its own. It is a refit of {run.parent['run_id']}." for run in refits]
    return Comparison(metric, bool(criterion.higher_is_better), keys, groups, warnings)


def each_data_set(comparison: Comparison, rank_by: str | None) -> list[Comparison]:
    """A comparison for each set of runs whose figures are of the same data, the largest first."""
    sets: dict[str, list[RunFolder]] = {}
    for run in comparison.runs:
        sets.setdefault(_origin(run)["data"], []).append(run)
    if len(sets) < 2:
        return [comparison]

    def metric_for(runs: list[RunFolder]) -> str:
        has_it = rank_by and any(final_metric(run, comparison.metric) is not None for run in runs)
        return str(rank_by) if has_it else default_metric(runs)

    def compared(runs: list[RunFolder]) -> Comparison:
        try:
            return compare(runs, metric_for(runs))
        except InputError:  # scripts that logged no such metric
            return Comparison(LOSS.name, False, [], [Group({}, runs, LOSS.name)], [])

    return list(map(compared, sorted(sets.values(), key=len, reverse=True)))


def default_metric(runs: list[RunFolder]) -> str:
    """That of the runs' sweeps, or else their train.metric: if there is only one, and every finished run has it."""
    of_sweeps = {latest_metric(run.path) for run in runs} - {None}
    finished = [run for run in runs if run.state == "completed" and not run.parent]
    for names in (of_sweeps, set(map(criterion_name, runs))):
        if len(names) == 1:
            rank_by = str(names.pop())
            if all(final_metric(run, split_direction(rank_by)[0]) is not None for run in finished):
                return rank_by
    return LOSS.name


def settings_of(run: RunFolder, with_data_paths: bool) -> dict[str, Any]:
    hidden = _HIDDEN_KEYS if with_data_paths else _HIDDEN_KEYS | _DATA_PATH_KEYS
    own = {"learner": run.id} if run.kind == "learner" else {}  # each has learnt from samples of its own
    hidden = hidden - {"data.fold"} if run.kind == "script" else hidden
    settings = flatten(run.config) | _changed_by_resume(run)
    if settings.get("data.split") == "auto":  # a stored run that lacks the key may have the same split
        del settings["data.split"]
    return own | {key: masked_value(key, value) for key, value in settings.items() if key not in hidden}


def _derived_keys(groups: list[Group], keys: list[str]) -> list[str]:
    """Such as the steps, in a sweep of the batch size: all runs' commands name the same other keys, and not these."""
    commands = {str(run.manifest.get("command")) for group in groups for run in group.runs}
    named = {tuple(key for key in keys if f"{key}=" in command) for command in commands}
    chosen = named.pop() if len(named) == 1 and all(" sweep " in command for command in commands) else ()
    are_enough = len({json.dumps([group.settings[key] for key in chosen]) for group in groups}) == len(groups)
    return [key for key in keys if key in _DERIVED_KEYS and key not in chosen] if chosen and are_enough else []


def _follows_lr(configs: list[dict[str, Any]], key: str) -> bool:
    """Whether it is one of Muon's rates for AdamW, and has its default wherever it is set: half of `optim.lr`."""
    is_rate = key in ("optim.adamw_lr", "optim.embedding_lr")
    return is_rate and all(config.get("optim.lr") == 2 * config[key] for config in configs if key in config)


def _rank(group: Group, sign: int) -> tuple[float, float]:
    """Groups with a result come first, and then paused ones by how far they got."""
    if group.mean is not None:
        return -math.inf, sign * group.mean
    step, value = group.paused_at or (0, 0)
    return -step, sign * value


def _changed_by_resume(run: RunFolder) -> dict[str, str]:
    """The keys that a resume changed, each with all its values. Such a run is grouped apart from its last config."""
    configs: Sequence[Mapping[str, Any]] = run.manifest.get("configs", [])
    if len(run.manifest.get("attempts", [])) > 1 and (current := run.store.current()):
        configs = run.attempts_behind(current)
    found: dict[str, str] = {}
    for before, after in itertools.pairwise(configs):
        for key, (old, new) in changes(before["config"], after["config"]).items():
            if run.kind == "script" or key.startswith(_TRAINING_KEYS):
                found[key] = f"{found.get(key, shown(old))}, {shown(new)} from {after['first_step']}"
    return found


def _varies(configs: list[dict[str, Any]], key: str) -> bool:
    return any(config.get(key) != configs[0].get(key) for config in configs)


def _origin(run: RunFolder) -> dict[str, str]:
    """Hashes of what a metric depends on besides the config and the code: the data and the tokenizer."""
    manifest, folds = run.manifest, folds_of(run)
    record = manifest.get("data", {})
    sources = [source["sha256"] for source in record.get("sources", {}).values()]
    split = [folds] if folds else data_key(run, "val_size") or data_key(run, "val_fraction")
    if (kind := record.get("split", {}).get("kind")) in ("group", "time", "files", "none"):
        split = [split, kind, data_key(run, "group"), data_key(run, "time")]
    if record.get("split", {}).get("has_folds"):
        split = [split, "all rows"]
    return {
        "data": sha256_json([sources or record.get("revision"), split]),
        "tokenizer": "" if folds else manifest.get("binding", {}).get("label_schema_sha256", ""),
    }


def _code_hashes(runs: list[RunFolder]) -> dict[Path, str]:
    """For each run's folder, a hash of its code. An edited config is no difference in code: its keys are compared."""
    modules = differing_modules(run.manifest for run in runs)
    lists_modules = not any(is_whole_repository(run.manifest) for run in runs)
    # A function that only some runs name shows as a key, so it counts only if they have different versions of it.
    functions = {
        (PurePath(spec).name, sha256) for run in runs for spec, sha256 in run.manifest.get("functions", {}).items()
    }
    version_counts = Counter(name for name, _ in functions)
    hashes = {}
    for run in runs:
        manifest = run.manifest
        versions = [manifest.get(key) for key in ("code_sha256", "code_commit", "trainkit")]
        versions += [
            sha256 for spec, sha256 in manifest.get("functions", {}).items() if version_counts[PurePath(spec).name] > 1
        ]
        if lists_modules:
            edits = [manifest["code_modules"].get(name) for name in modules]
        else:
            edits = [manifest.get("code_diff_sha256")]
        hashes[run.path] = sha256_json([versions, edits])
    return hashes


def _verdict(group: Group, best: Group, sign: int) -> tuple[str, float | None]:
    """The verdict as JSON and CSV have it, and the p-value if there was a test."""
    if not group.values:
        return "no result", None
    if group is best:
        return "best", None
    ours, theirs = _origin(group.runs[0]), _origin(best.runs[0])
    if ours["data"] != theirs["data"] or (
        ours["tokenizer"] != theirs["tokenizer"] and group.metric != "val_bits_per_byte"
    ):
        return "not comparable", None
    if group.metric == LOSS.name and _loss_weights(group.runs[0]) != _loss_weights(best.runs[0]):
        return "not comparable", None
    differences = [value - best.samples[key] for key, value in group.samples.items() if key in best.samples]
    count = len(differences) if group.folds else min(len(group.values), len(best.values))
    if count < 2:
        return _verdict_on_examples(group, best)
    # Equal differences, as of accuracies that are each one example apart, would give p = 0.
    if group.folds or (len(differences) == count and not math.isclose(min(differences), max(differences))):
        p_value = paired_p_value(differences, group.folds)
        group.is_paired = True
        is_behind = sign * sum(differences) > 0  # the means may be over further seeds
    else:
        p_value, is_behind = welch_p_value(group.values, best.values), True
    return "worse" if is_behind and p_value < SIGNIFICANCE else "within noise", p_value


def _loss_weights(run: RunFolder) -> Any:
    """Those of `balanced` differ a little between folds."""
    weights = value_at(run.config, "train.class_weights") if run.can_resume else None
    return [f"{weight:.1g}" for weight in weights.values()] if isinstance(weights, dict) else weights


def _verdict_on_examples(group: Group, best: Group) -> tuple[str, float | None]:
    """Between two single runs that were scored on the same examples."""
    runs = [*group.counted.values(), *best.counted.values()]
    if len(runs) == 2 and len({run.manifest.get("data", {}).get("revision") for run in runs}) == 1:
        ours, theirs = (run.scores for run in runs)
        deviations = [scores.get("deviations", {}).get(group.metric) for scores in (ours, theirs)]
        if all(deviations) and ours["groups"] == theirs["groups"] and len(deviations[0]) == len(deviations[1]):
            group.is_tested_on_examples = True
            p_value = examples_p_value(group.values[0] - best.values[0], *deviations)
            return "worse" if p_value < SIGNIFICANCE else "within noise", p_value
    return f"too few {group.unit}s to tell", None


def _warnings(varying: list[str], metric: str) -> list[str]:
    warnings = []
    if "data" in varying:
        warnings.append("These runs were evaluated on different data, so their metrics are not comparable.")
    elif "tokenizer" in varying and metric != "val_bits_per_byte":
        warnings.append(
            "The tokenizers differ, so per-token losses are not comparable. Use --metric val_bits_per_byte."
        )
    if "code" in varying:
        warnings.append(
            "The code differs between these runs, so the settings shown may not be the only cause of a difference."
        )
    return warnings
