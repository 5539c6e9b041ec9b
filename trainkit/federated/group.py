"""The group of sites under secure aggregation, as the coordinator assembles it and as each site checks it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from trainkit.base.hashing import sha256_json
from trainkit.federated.rounds.aggregators import capped, shares

CLAIMS = ("key", "nonce", "examples")  # of each member


@dataclass(frozen=True)
class Group:
    members: dict[str, dict[str, Any]]  # by name: its public `key`, its `nonce`, and the `examples` that it claims
    max_examples: int | None
    rollbacks: int

    @cached_property
    def id(self) -> str:
        """Masks depend on it, so they cancel only among sites that were all told the same."""
        return sha256_json([self.members, self.max_examples, self.rollbacks])

    @property
    def keys(self) -> dict[str, str]:
        return {name: member["key"] for name, member in sorted(self.members.items())}

    def share_of(self, name: str) -> float:
        examples = capped([member["examples"] for member in self.members.values()], self.max_examples)
        return shares("mean", examples, [])[list(self.members).index(name)]
