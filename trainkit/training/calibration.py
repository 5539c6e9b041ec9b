"""calibration.json: what a task fitted on the validation outputs of a checkpoint's weights. A task defines its keys."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainkit.base.files import check_schema, json_bytes

FILE = "calibration.json"
SCHEMA = 1

Calibration = Mapping[str, Any]


def calibration_in(assets: Mapping[str, bytes]) -> Calibration:
    """Empty if they have none."""
    if FILE not in assets:
        return {}
    check_schema(record := json.loads(assets[FILE]), SCHEMA, Path(FILE))
    return {name: value for name, value in record.items() if name != "schema"}


def as_asset(calibration: Calibration) -> dict[str, bytes]:
    return {FILE: json_bytes({"schema": SCHEMA, **calibration})} if calibration else {}
