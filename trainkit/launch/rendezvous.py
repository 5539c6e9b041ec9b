"""Bringing several ranks together: under torchrun, or as processes started here for `--nproc`.

Either way, rank 0 validates the input and owns the run folder and its lock, as a single process does. It then posts
a plan in the store. The other ranks wait for the plan, and only compute.
"""

import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from trainkit.base import files
from trainkit.base.console import say
from trainkit.base.errors import InputError

if TYPE_CHECKING:
    from torch.distributed import Store

    from trainkit.training.ranks import Ranks

PLAN = "plan"
MAX_RANKS = 256  # on one machine
PLAN_WAIT = timedelta(days=1)  # rank 0 may have a large corpus to prepare first
GRACE = 15  # seconds for rank 0 to notice by itself that another has died


def under_torchrun() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1 and "RANK" in os.environ


def is_follower() -> bool:
    return under_torchrun() and int(os.environ["RANK"]) > 0


def torchrun_store() -> "Store":
    import torch.distributed as dist

    store, _, _ = next(dist.rendezvous("env://", timeout=PLAN_WAIT))
    return dist.PrefixStore(f"trainkit/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


class Rendezvous:
    """Rank 0's handle on the other ranks. If the `with` block ends with no plan posted, torchrun's ranks exit."""

    def __init__(self, nproc: int) -> None:
        if not 1 <= nproc <= MAX_RANKS:
            raise InputError(f"--nproc should be from 1 to {MAX_RANKS}, not {nproc}.")
        if nproc > 1 and under_torchrun():
            raise InputError("torchrun has already started the ranks. Leave out --nproc.")
        if nproc > 1:  # read as torch is imported. DDP would advise against an option that exact resume needs.
            os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
        self._nproc, self._posted = nproc, False

    def __enter__(self) -> "Rendezvous":
        return self

    def __exit__(self, *_: object) -> None:
        if under_torchrun() and not self._posted:
            torchrun_store().set(PLAN, "null")

    @property
    def ranks(self) -> "Ranks":
        from trainkit.training.ranks import Ranks

        return Ranks.from_environment() if under_torchrun() else Ranks(0, self._nproc, 0, self._nproc)

    @contextmanager
    def start_ranks(self, plan: str, run_dir: Path) -> Iterator["Store"]:
        """Post the plan, and yield the store through which the ranks find each other."""
        self._posted = True
        with ExitStack() as stack:
            store = torchrun_store() if under_torchrun() else stack.enter_context(_local_ranks(self._nproc, run_dir))
            store.set(PLAN, plan)
            yield store


@contextmanager
def _local_ranks(count: int, run_dir: Path) -> Iterator["Store"]:
    """Start ranks 1 and up. They use a FileStore and loopback sockets, so nothing listens on the network."""
    import torch.distributed as dist

    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") if sys.platform != "win32" else ():
        os.environ[name] = "lo0" if sys.platform == "darwin" else "lo"
    store_file = files.scratch_path(run_dir / "ranks")
    followers: list[subprocess.Popen[bytes]] = []
    done = threading.Event()
    try:
        for rank in range(1, count):
            variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
            environment = os.environ | {name: str(value) for name, value in variables.items()}
            command = [sys.executable, "-m", "trainkit.launch.follower", str(store_file)]
            # A follower's stdin closes when this process dies. In a session of its own, Ctrl-C reaches only rank 0.
            followers.append(
                subprocess.Popen(command, stdin=subprocess.PIPE, stdout=2, env=environment, start_new_session=True)
            )
        threading.Thread(target=_watch, args=(followers, done), daemon=True).start()
        yield dist.FileStore(str(store_file), -1)
        for follower in followers:
            with suppress(subprocess.TimeoutExpired):
                follower.wait(GRACE)
    finally:
        done.set()
        for follower in followers:
            follower.kill()
            follower.communicate()
        store_file.unlink(missing_ok=True)


def _watch(followers: list[subprocess.Popen[bytes]], done: threading.Event) -> None:
    """Exit if a rank dies. gloo reports that at once, but NCCL and the first rendezvous would keep waiting."""
    while not done.wait(0.5):
        dead = [rank for rank, follower in enumerate(followers, start=1) if follower.poll()]
        if dead and not done.wait(GRACE):
            say(f"error: Rank {dead[0]} has died. The last checkpoint is safe: `trainkit resume` continues from it.")
            os._exit(1)
