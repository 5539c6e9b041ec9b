"""Optional dependencies."""

import importlib
from types import ModuleType

from trainkit.base.errors import InputError


def import_extra(module: str, extra: str, needed_for: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InputError(
            f'{needed_for} needs {module.partition(".")[0]}. In trainkit\'s folder, run: pip install ".[{extra}]"'
        ) from None
