"""The keys' tables in docs/config.md, and their JSON Schema. `python -m trainkit.config.reference` rewrites both."""

import json
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from trainkit.config.federated import Privacy
from trainkit.config.fixed_keys import why_fixed
from trainkit.config.model import Lora
from trainkit.config.objectives import objective_of_key
from trainkit.config.schema import SECTIONS, Config
from trainkit.config.section import Section


def reference() -> str:
    sections: dict[str, type[Section]] = {"Top level": Config, **SECTIONS, "model.lora": Lora}
    sections["federated.privacy"] = Privacy
    return "\n".join(_table(name, section) for name, section in sections.items())


def json_schema() -> str:
    """The schema for editors. It has each key's type and limits, but not the rules between keys."""
    schema = Config.model_json_schema()
    schema["properties"]["extends"] = {"type": "string", "description": "Start from this other file."}
    schema["properties"]["federated"]["anyOf"].append({"type": "boolean"})
    return json.dumps({"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}, indent=1) + "\n"


def _table(title: str, section: type[Section]) -> str:
    lines = [f"### {title}", "", "| Key | Default | Meaning |", "|---|---|---|"]
    for name, field in sorted(section.model_fields.items(), key=lambda item: bool(objective_of_key(item[0]))):
        if name in SECTIONS:
            continue
        owners = {kind: keys[name] for kind, keys in section.KINDS.items() if name in keys}
        defaults = {kind: _shown(value) for kind, value in owners.items() if value is not None}
        by_kind = ", ".join(f"{kind}: {value}" for kind, value in defaults.items())
        default = by_kind if len(set(defaults.values())) > 1 else next(iter(defaults.values()), _shown(field.default))
        choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
        notes = [f"{', '.join(map(_shown, choices))}."] if choices else []
        notes += [f"({', '.join(owners)})"] if 0 < len(owners) < len(section.KINDS) else []
        notes += [f"({objective})"] if (objective := objective_of_key(name)) else []
        mark = " †" if why_fixed(name if section is Config else f"{title}.{name}") else ""
        lines.append(f"| `{name}`{mark} | {default} | {' '.join([*notes, field.description or ''])} |")
    return "\n".join([*lines, ""])


def _shown(value: Any) -> str:
    return "" if value is None else f"`{value if isinstance(value, str) else json.dumps(value)}`"


if __name__ == "__main__":
    page = Path("docs/config.md")
    page.write_text(page.read_text("utf-8").partition("### Top level")[0] + reference(), "utf-8")
    Path("configs/schema.json").write_text(json_schema(), "utf-8")
