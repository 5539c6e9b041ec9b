"""The group of sites under secure aggregation, as the coordinator assembles it and as each site checks it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from trainkit.base.hashing import sha256_json
from trainkit.federated.aggregators import capped, shares


@dataclass(frozen=True)
class Group:
    members: dict[str, dict[str, Any]]  # by name: its public `key`, and the `examples` that it claims
    max_examples: int | None
    rollbacks: int

    @cached_property
    def id(self) -> str:
        """Masks depend on it, so they cancel only among sites that were all told the same."""
        return sha256_json(
            [
                sorted((name, one["key"], one["examples"]) for name, one in self.members.items()),
                self.max_examples,
                self.rollbacks,
            ]
        )

    @property
    def keys(self) -> dict[str, str]:
        return {name: member["key"] for name, member in sorted(self.members.items())}

    @property
    def fingerprint(self) -> str:
        """Of the names and the keys, for the sites to compare among themselves."""
        digits = sha256_json(self.keys)
        return "-".join(digits[start : start + 4] for start in range(0, 32, 4))

    def share_of(self, name: str) -> float:
        examples = capped([member["examples"] for member in self.members.values()], self.max_examples)
        return shares("mean", examples, [])[list(self.members).index(name)]
