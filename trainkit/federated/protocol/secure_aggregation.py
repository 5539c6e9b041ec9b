"""Secure aggregation by pairwise masks, as in Bonawitz et al. (2017), with no recovery of a missing site's masks.

A site scales its difference by its share of the mean, and rounds it to 32-bit fixed point. Each pair of sites derives
a stream from their X25519 secret, which one adds and the other subtracts, modulo 2**32. The streams cancel only in
the sum over the whole group. The primitives are those of the `cryptography` package.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainkit.base.errors import TrainkitError
from trainkit.base.hashing import sha256_json
from trainkit.federated.protocol.site_reports import capped_examples
from trainkit.federated.protocol.weights import Arrays, Vector

SCALE = 2**22  # so a site's part of the mean is rounded by at most 1.2e-7
LIMIT = 500  # of one value's difference. Below it, the sum cannot overflow.


CLAIMS = ("key", "nonce", "examples")  # of each member of the group


@dataclass(frozen=True)
class Group:
    """The sites of a round, as the coordinator assembles them and as each site checks them."""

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
        examples = capped_examples([member["examples"] for member in self.members.values()], self.max_examples)
        return examples[list(self.members).index(name)] / sum(examples)


def new_private_key() -> str:
    from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

    return X25519PrivateKey.generate().private_bytes_raw().hex()


def public_key(private_key: str) -> str:
    from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

    return X25519PrivateKey.from_private_bytes(bytes.fromhex(private_key)).public_key().public_bytes_raw().hex()


def masked(
    difference: Vector, share: float, name: str, private_key: str, keys: Mapping[str, str], context: str
) -> Arrays:
    """`keys` are the group's public keys, by name. No two different updates may be masked in one `context`."""
    if not np.abs(difference).max() < LIMIT:
        raise TrainkitError(f"Training diverged: a weight moved by {LIMIT} or more. The job needs a lower optim.lr.")
    # The last word is zero, so the coordinator can tell whether the masks have cancelled.
    values = np.append(difference.astype(np.float64), 0)
    words = np.rint(values * share * SCALE).astype(np.int32).view(np.uint32)
    for other, key in keys.items():
        if name < other:
            words += _stream(private_key, key, context, len(words))
        elif name > other:
            words -= _stream(private_key, key, context, len(words))
    return {"masked": words}


def unmasked_mean(updates: Sequence[Arrays]) -> Vector:
    """The mean difference, from the masked updates of the whole group."""
    total = np.zeros_like(updates[0]["masked"])
    for update in updates:
        total += update["masked"]
    if total[-1]:
        raise MasksDiffer("The sites' masks do not cancel: they did not all see the same keys and weights.")
    return (total[:-1].view(np.int32) / SCALE).astype(np.float32)


class MasksDiffer(TrainkitError):
    """The sum of a round's masked updates is random."""


def _stream(private_key: str, other_key: str, context: str, count: int) -> NDArray[Any]:
    from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
    from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
    from cryptography.hazmat.primitives.hashes import SHA256
    from cryptography.hazmat.primitives.kdf.hkdf import HKDF

    ours = X25519PrivateKey.from_private_bytes(bytes.fromhex(private_key))
    try:
        secret = ours.exchange(X25519PublicKey.from_public_bytes(bytes.fromhex(other_key)))
    except ValueError:
        raise TrainkitError("The group holds a key that is not a valid X25519 key, so nothing was sent.") from None
    key = HKDF(SHA256(), 32, salt=None, info=f"trainkit mask 1 {context}".encode()).derive(secret)
    cipher = Cipher(algorithms.ChaCha20(key, nonce=bytes(16)), mode=None)  # each key is used for one stream
    return np.frombuffer(cipher.encryptor().update(bytes(4 * count)), "<u4")
