"""`trainkit prepare`: getting a config's data ready, with no run made."""

from typing import Any

from trainkit.base.errors import InputError
from trainkit.config.load import ConfigSource, Overrides, load_config
from trainkit.data.clips import SpeechData
from trainkit.data.labelled import LabelledData
from trainkit.experiment.inputs import new_inputs


def prepare(config: ConfigSource, overrides: Overrides = ()) -> dict[str, Any]:
    """Download, check and convert the data ahead of a run, and return a summary."""
    inputs = new_inputs(load_config(config, overrides), with_code=False)
    if inputs.data is None:
        raise InputError("A task of your own brings its own data, so there is nothing to prepare.")
    if not isinstance(
        inputs.data, LabelledData | SpeechData
    ):  # tokens are ready for any objective, and torch would cost memory
        return inputs.data.summary()

    from trainkit.experiment.build import prepare_task

    prepared = prepare_task(inputs)[1]
    return prepared.facts | prepared.summary
