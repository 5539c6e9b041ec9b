"""Train small models from one YAML file, in a run that cannot be lost.

Names are imported when first used, so `import trainkit` does not load torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

__all__ = [
    "InputError",
    "LanguageTask",
    "Learner",
    "Metric",
    "Run",
    "Task",
    "TokenBin",
    "TrainkitError",
    "WholeBatchTask",
    "cosine_lr",
    "export",
    "git_sha",
    "load",
    "load_checkpoint",
    "load_yaml",
    "make_adamw",
    "peak_memory_bytes",
    "pick_device",
    "refit",
    "resume",
    "save_checkpoint",
    "seed_all",
    "sha256_file",
    "sync",
    "train",
]

_NAMES_BY_MODULE = {
    "base.devices": ["peak_memory_bytes", "pick_device", "sync"],
    "base.errors": ["InputError", "TrainkitError"],
    "base.hashing": ["sha256_file"],
    "base.machine": ["git_sha"],
    "base.seeding": ["seed_all"],
    "config.yaml_text": ["load_yaml"],
    "data.text.bins": ["TokenBin"],
    "exporters.export": ["export"],
    "launch.refit": ["refit"],
    "launch.resume": ["resume"],
    "launch.start": ["train"],
    "experiment.load": ["load"],
    "ondevice.learner": ["Learner"],
    "runs.metrics": ["Metric"],
    "runs.run": ["Run"],
    "training.own_loop_checkpoint": ["load_checkpoint", "save_checkpoint"],
    "training.optimizers.optim": ["make_adamw"],
    "training.optimizers.schedules": ["cosine_lr"],
    "training.task": ["LanguageTask", "Task", "WholeBatchTask"],
}

if TYPE_CHECKING:
    from trainkit.base.devices import peak_memory_bytes, pick_device, sync
    from trainkit.base.errors import InputError, TrainkitError
    from trainkit.base.hashing import sha256_file
    from trainkit.base.machine import git_sha
    from trainkit.base.seeding import seed_all
    from trainkit.config.yaml_text import load_yaml
    from trainkit.data.text.bins import TokenBin
    from trainkit.experiment.load import load
    from trainkit.exporters.export import export
    from trainkit.launch.refit import refit
    from trainkit.launch.resume import resume
    from trainkit.launch.start import train
    from trainkit.ondevice.learner import Learner
    from trainkit.runs.metrics import Metric
    from trainkit.runs.run import Run
    from trainkit.training.optimizers.optim import make_adamw
    from trainkit.training.optimizers.schedules import cosine_lr
    from trainkit.training.own_loop_checkpoint import load_checkpoint, save_checkpoint
    from trainkit.training.task import LanguageTask, Task, WholeBatchTask
else:

    def __getattr__(name: str) -> Any:
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                return getattr(importlib.import_module(f"trainkit.{module}"), name)
        raise AttributeError(f"module 'trainkit' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
