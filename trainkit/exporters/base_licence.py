"""The pretrained model that a run goes back to, and the licence that its card states."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from trainkit.base.errors import TrainkitError, first_line
from trainkit.config.published import without_paths
from trainkit.runs.folder import MANIFEST, RunFolder

MAX_DEPTH = 20  # of runs and exports that were fine-tuned from each other


@dataclass(frozen=True)
class Base:
    hub_name: str | None = None  # None: a folder, or a run that is gone
    licence: dict[str, str] = field(default_factory=dict)  # the keys of a card's header. Empty if it is not known.

    @property
    def licence_name(self) -> str | None:
        return self.licence.get("license_name") or self.licence.get("license")


def is_hub_name(name: str) -> bool:
    """A run stores any other base by its absolute path."""
    return bool(without_paths(name) == name)


def base_model(model: dict[str, Any]) -> Base | None:
    """For a config's `model` block. None if the weights go back to a run that was trained from scratch."""
    for _ in range(MAX_DEPTH):
        if not (name := model.get("pretrained")):
            return None
        if is_hub_name(name):
            return Base(name, _licence_in(_header_on_hub(name, model.get("revision")), name))
        if (Path(name) / MANIFEST).is_file():
            model = RunFolder(Path(name)).config.get("model") or {"pretrained": name}
            continue
        header = _header_in(Path(name))
        earlier = header.get("base_model")
        if "license" in header or not isinstance(earlier, str) or "trainkit" not in header.get("tags", ()):
            return Base(None, _licence_in(header, None))
        model = {"pretrained": earlier}
    return Base()


def _header_on_hub(name: str, revision: str | None) -> dict[str, Any]:
    from huggingface_hub import HfApi, errors

    try:
        card = HfApi().model_info(name, revision=revision).card_data
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
        return {}
    except Exception as error:  # a card must not call a licence unknown because the network failed
        raise TrainkitError(
            f"Cannot read the licence of {name} from the Hub ({first_line(error)}), so nothing was uploaded. Try again."
        ) from None
    return {key: card.get(key) for key in ("license", "license_name", "license_link")} if card else {}


def _header_in(folder: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, yaml.YAMLError):
        before, text, _ = f"\n{(folder / 'README.md').read_text('utf-8-sig')}".split("\n---", 2)
        if not before.strip() and isinstance(header := yaml.safe_load(text), dict):
            return header
    return {}


def _licence_in(header: dict[str, Any], hub_name: str | None) -> dict[str, str]:
    given = header.get("license")
    names = [name for name in (given if isinstance(given, list) else [given]) if isinstance(name, str)]
    if not names or names == ["unknown"]:
        return {}
    if len(names) > 1:
        return {"license": "other", "license_name": "-and-".join(names)}
    licence = {"license": names[0]}
    if isinstance(name := header.get("license_name"), str):
        licence["license_name"] = name
    if isinstance(link := header.get("license_link"), str) and link.startswith("https://"):
        licence["license_link"] = link
    elif isinstance(link, str) and hub_name:  # a file of that repository
        licence["license_link"] = f"https://huggingface.co/{hub_name}/blob/main/{link}"
    return licence
