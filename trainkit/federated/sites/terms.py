"""What a site agrees to: the job's terms, which it pins on joining, and the conditions that it sets itself."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trainkit.base.console import join_names
from trainkit.base.errors import InputError
from trainkit.base.hashing import sha256_json
from trainkit.config.changes import flatten
from trainkit.config.schema import Config
from trainkit.federated.sites.state import SiteState

Terms = dict[str, Any]  # by dotted key: all that a recipe makes a site do

# The other keys under `federated` concern only the coordinator.
_JOB_KEYS = ("local_data", "rounds", "local_steps", "proximal", "compress", "density", "max_examples")
_PROTECTIONS = ("secure_aggregation", "privacy")
_LENGTH = ("federated.rounds", "train.steps")  # the owner may extend a job, which adds no privacy budget


@dataclass(frozen=True)
class Conditions:
    """The site's own, from its command line."""

    max_epsilon: float | None = None
    requires_masks: bool = False
    fingerprint: str | None = None
    sends_scores: bool | None = None  # None: only in a job that has neither masks nor noise

    def check(self, config: Config) -> None:
        privacy = config.job.privacy
        if self.max_epsilon and not (privacy and privacy.epsilon <= self.max_epsilon):
            offered = f"epsilon {privacy.epsilon:g}" if privacy else "no differential privacy"
            raise InputError(
                f"The job has {offered}, and --max-epsilon is {self.max_epsilon:g}. Nothing was sent. Ask its owner "
                f"for a job with federated.privacy.epsilon={self.max_epsilon:g}."
            )
        if self.requires_masks and not config.job.secure_aggregation:
            raise InputError(
                "The job does not mask its updates, and you gave --require-masks. Nothing was sent. Ask its owner for "
                "a job with federated.secure_aggregation=true."
            )


def terms_of(recipe: Mapping[str, Any], base_sha256: list[str]) -> Terms:
    """`base_sha256` are the hashes of the pretrained weights that the site has downloaded."""
    config = recipe["config"]
    job = {key: value for key, value in config["federated"].items() if key in (*_JOB_KEYS, *_PROTECTIONS)}
    hashed = {
        "the columns, labels or tokenizer": [recipe["assets"], recipe["shapes"]],
        "the code": recipe["code"],
        "the pretrained weights": base_sha256,
    }
    return flatten(config | {"federated": job}) | {name: sha256_json(value)[:32] for name, value in hashed.items()}


def fingerprint_of(terms: Terms, keys: Mapping[str, str]) -> str:
    """For the sites to compare among themselves. `keys` are the group's public keys, by name, if it has any."""
    digits = sha256_json([terms, keys])
    return "-".join(digits[start : start + 4] for start in range(0, 32, 4))


def agree(state: SiteState, terms: Terms, keys: Mapping[str, str], expected: str | None) -> None:
    """Pin the terms, or refuse them. Giving their fingerprint as `expected` accepts any change."""
    fingerprint = fingerprint_of(terms, keys)
    if expected and expected.strip().lower() != fingerprint:
        raise InputError(
            f"The job's fingerprint is {fingerprint}, and --fingerprint is {expected}. So its recipe or its sites' "
            "keys are not the ones that you expect. No update was sent on these terms. "
            "Ask the other sites what they see."
        )
    if expected:
        state.peers = {}
    elif changed := _changes(state, terms):
        raise InputError(
            f"The job has changed since this site joined it: {join_names(changed, 10)}. "
            "No update was sent on these terms. "
            f"If you agree, and the other sites see the same fingerprint, add: --fingerprint {fingerprint}"
        )
    state.terms = terms
    state.pinned_prefixes = ("",)


def agree_to_peers(state: SiteState, terms: Terms, keys: Mapping[str, str], name: str) -> None:
    """A site that loses its state comes back with a new key, but so would a coordinator that poses as that site.

    An update stays masked while one of the keys that were first seen is left. A key that has gone never counts again.
    """
    others = {other: key for other, key in keys.items() if other != name}
    kept = {other: key for other, key in (state.peers or others).items() if others.get(other) == key}
    if not kept:
        raise InputError(
            "All the other sites have new keys, with which the coordinator could unmask this site. "
            "No update was sent with those keys. "
            f"If the other sites see the same fingerprint, add: --fingerprint {fingerprint_of(terms, keys)}"
        )
    state.peers = kept


def _changes(state: SiteState, offered: Terms) -> list[str]:
    pinned = state.terms
    if not pinned:
        return []
    keys = [key for key in pinned | offered if key.startswith(state.pinned_prefixes) and key not in _LENGTH]
    return [
        f"{key} from {json.dumps(pinned.get(key))} to {json.dumps(offered.get(key))}"
        for key in keys
        if pinned.get(key) != offered.get(key)
    ]
