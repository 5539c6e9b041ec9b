"""The files in which sentence-transformers says how an encoder's outputs become one vector."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from trainkit.base.errors import InputError

MODULES = "modules.json"
PROMPTS = "config_sentence_transformers.json"
LENGTH = "sentence_bert_config.json"
POOLING = "1_Pooling/config.json"
FILES = (MODULES, PROMPTS, LENGTH, POOLING)

_POOLING_FLAGS = {"mean": "pooling_mode_mean_tokens", "cls": "pooling_mode_cls_token", "max": "pooling_mode_max_tokens"}
_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}
_E5 = re.compile(r"(^|[/\\])(multilingual-)?e5-(small|base|large)(-v2|-unsupervised)?$")


@dataclass(frozen=True)
class SentenceSettings:
    """The defaults are for an encoder that has none of these files."""

    pooling: str = "mean"
    normalises: bool = True
    lowers_case: bool = False
    context: int | None = None  # the tokens at which it cuts a text
    prompts: dict[str, str] = field(default_factory=dict)  # prefixes, by name
    default_prompt: str | None = None  # one of those names
    unsupported: str = ""  # words to follow the model's name

    @staticmethod
    def from_files(files: Mapping[str, str]) -> "SentenceSettings":
        try:
            return _read(files) if MODULES in files else SentenceSettings()
        except (ValueError, KeyError, TypeError, AttributeError):
            return SentenceSettings(unsupported=f"has a {MODULES} or a {POOLING} that is damaged or missing")

    def check(self, name: str) -> None:
        if self.unsupported:
            raise InputError(
                f"{name} {self.unsupported}. trainkit embeds with an encoder whose tokens are pooled by their mean, "
                "their maximum or the first. Choose such a model, as sentence-transformers/all-MiniLM-L6-v2 is."
            )

    def prefix(self, input_type: str | None) -> str:
        """`input_type` is query, document or None."""
        names = _PROMPT_NAMES[input_type] if input_type else (self.default_prompt or "",)
        return next(filter(None, map(self.prompts.get, names)), "")

    def with_prefixes(self, query: str | None, document: str | None) -> "SentenceSettings":
        """Those that are None stay as they are. Both get the names that `encode_query` and `encode_document` read."""
        given = {"query": query, "document": document}
        prefixes = {name: self.prefix(name) if prefix is None else prefix for name, prefix in given.items()}
        others = {name: prefix for name, prefix in self.prompts.items() if name not in _PROMPT_NAMES["document"]}
        default = "document" if self.default_prompt in _PROMPT_NAMES["document"] else self.default_prompt
        return replace(self, prompts=others | prefixes, default_prompt=default)

    def to_files(self, width: int) -> dict[str, str]:
        """In the layout that every version of sentence-transformers reads."""
        kinds = ["Transformer", "Pooling", "Normalize"][: 2 + self.normalises]
        modules = [
            {
                "idx": n,
                "name": str(n),
                "path": f"{n}_{kind}" if n else "",
                "type": f"sentence_transformers.models.{kind}",
            }
            for n, kind in enumerate(kinds)
        ]
        flags = {flag: mode == self.pooling for mode, flag in _POOLING_FLAGS.items()}
        prompts = {"prompts": self.prompts, "default_prompt_name": self.default_prompt}
        records = {
            MODULES: modules,
            PROMPTS: {"__version__": {}, **prompts, "similarity_fn_name": "cosine"},
            LENGTH: {"max_seq_length": self.context, "do_lower_case": self.lowers_case},
            POOLING: {"word_embedding_dimension": width, **flags},
        }
        return {name: json.dumps(record, indent=2) for name, record in records.items()}


def with_known_prompts(files: dict[str, str], model_name: str) -> dict[str, str]:
    """The E5 models need prefixes, which only their cards name."""
    if PROMPTS in files or not _E5.search(model_name):
        return files
    return files | {PROMPTS: json.dumps({"prompts": {"query": "query: ", "document": "passage: "}})}


def _read(files: Mapping[str, str]) -> SentenceSettings:
    kinds = [module["type"].rpartition(".")[2] for module in json.loads(files[MODULES])]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        return SentenceSettings(unsupported=f"has the modules {', '.join(kinds)}")
    pooling = json.loads(files[POOLING])
    length, settings = (json.loads(files.get(name, "{}")) for name in (LENGTH, PROMPTS))
    by_flag = {flag: mode for mode, flag in _POOLING_FLAGS.items()}
    flagged = [by_flag.get(key, key) for key, is_set in pooling.items() if key.startswith("pooling_mode_") and is_set]
    mode = str(pooling.get("pooling_mode") or " and ".join(flagged))
    if mode not in _POOLING_FLAGS:
        return SentenceSettings(unsupported=f"has the pooling {mode}")
    if not pooling.get("include_prompt", True):
        return SentenceSettings(unsupported="leaves its prefix out of the pooling")
    return SentenceSettings(
        mode,
        "Normalize" in kinds,
        bool(length.get("do_lower_case")),
        int(length.get("max_seq_length") or 0) or None,
        {name: str(prefix) for name, prefix in (settings.get("prompts") or {}).items()},
        settings.get("default_prompt_name"),
    )
