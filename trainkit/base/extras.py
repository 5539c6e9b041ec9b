"""Optional dependencies."""

import importlib
import importlib.util
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from trainkit.base.errors import InputError

_MODULES = {
    "transformers": ["transformers"],
    "speech": ["transformers", "av", "soxr", "jiwer"],
    "onnx": ["onnx", "onnxscript", "onnxruntime"],
    "privacy": ["opacus"],
    "search": ["optuna", "scipy"],
    "gguf": ["gguf"],
    "litert": ["ai_edge_litert"],
    "mlflow": ["mlflow"],
    "wandb": ["wandb"],
    "ray": ["ray"],
}
_OLDEST_TRANSFORMERS = (5, 27)


def import_extra(module: str, extra: str, needed_for: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise _missing(module, extra, needed_for) from None


def require_extra(extra: str, needed_for: str) -> None:
    """It imports nothing, so it can be called before any slow work."""
    for module in _MODULES[extra]:
        if importlib.util.find_spec(module) is None:
            raise _missing(module, extra, needed_for)


@contextmanager
def quiet_transformers() -> Iterator[Any]:
    """Yields transformers, with its warnings and progress bars off. trainkit checks and reports what they would say."""
    needed_for = "This pretrained model"
    transformers = import_extra("transformers", "transformers", needed_for)
    if tuple(map(int, transformers.__version__.split(".")[:2])) < _OLDEST_TRANSFORMERS:
        raise _missing("a newer transformers", "transformers", needed_for)
    logging = transformers.logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    with warnings.catch_warnings(action="ignore"):
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        try:
            yield transformers
        finally:
            logging.set_verbosity(verbosity)
            if had_bars:
                logging.enable_progress_bar()


def _missing(module: str, extra: str, needed_for: str) -> InputError:
    return InputError(
        f'{needed_for} needs {module.partition(".")[0]}. In trainkit\'s folder, run: pip install ".[{extra}]"'
    )
