"""transformers.json: the small files of a model that transformers builds. Every checkpoint of it holds a copy."""

import json
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from trainkit.base.errors import InputError
from trainkit.base.extras import quiet_transformers
from trainkit.base.files import check_schema, json_bytes
from trainkit.data import sentence_files
from trainkit.data.sentence_files import SentenceSettings

FILE = "transformers.json"
SCHEMA = 1
SINGLE_LABEL = "single_label_classification"
CONFIG = "config.json"
GENERATION = "generation_config.json"
TEXT_TASKS = {
    "table": "text",
    "entities": "entities",
    "pairs": "embedding",
}  # by data.kind: what a text encoder can become


@dataclass(frozen=True)
class TransformersFiles:
    task: str  # causal, image, text, entities, embedding, whisper or ctc
    files: dict[str, str]  # by name: the configs, the preprocessor, the tokenizer and any custom code
    version: str  # of transformers, when they were read

    @staticmethod
    def from_assets(assets: Mapping[str, bytes]) -> "TransformersFiles | None":
        if FILE not in assets:
            return None
        record = json.loads(assets[FILE])
        check_schema(record, SCHEMA, Path(FILE))
        if not all(re.fullmatch(r"\w[\w.-]*", name) or name in sentence_files.FILES for name in record["files"]):
            raise InputError(f"{FILE} names a file outside its folder.")
        return TransformersFiles(record["task"], record["files"], record["version"])

    def to_bytes(self) -> bytes:
        return json_bytes({"schema": SCHEMA, **asdict(self)})

    @cached_property
    def config(self) -> dict[str, Any]:
        return dict(json.loads(self.files[CONFIG]))

    @cached_property
    def generation(self) -> dict[str, Any]:
        return dict(json.loads(self.files.get(GENERATION, "{}")))

    @property
    def labels(self) -> list[str]:
        """The classes of its head. Empty if it has no head of the kind that its task needs."""
        architecture = str(self.config.get("architectures"))
        if not architecture.endswith("Classification']") or ("ForToken" in architecture) != (self.task == "entities"):
            return []
        names = self.config.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}  # transformers' default is not saved
        return [str(names[number]) for number in sorted(names, key=int)]

    @property
    def problem_type(self) -> str:
        return str(self.config.get("problem_type") or SINGLE_LABEL)

    def has_head_for(self, labels: list[str], problem_type: str | None) -> bool:
        return bool(labels) and labels == self.labels and problem_type == self.problem_type

    def shapes(self) -> dict[str, Any]:
        """What builds the network. The labels and the kind of problem come from the data."""
        dropped = ("id2label", "label2id", "num_labels", "problem_type")
        config = {key: value for key, value in self.config.items() if key not in dropped}
        spec = {"task": self.task, "config": config, "generation": self.generation}
        if self.task == "embedding":
            settings = self.sentence_settings
            spec["options"] = {"pooling": settings.pooling, "normalises": settings.normalises}
        return {"transformers": spec}

    @cached_property
    def sentence_settings(self) -> SentenceSettings:
        return SentenceSettings.from_files(self.files)

    def with_sentence_settings(self, settings: SentenceSettings) -> "TransformersFiles":
        width = self.config.get("hidden_size") or self.config["dim"]
        return replace(self, files=self.files | settings.to_files(width))

    def for_task(self, task: str) -> "TransformersFiles":
        """The same text encoder, under another head."""
        is_kept = {name: task == "embedding" or name not in sentence_files.FILES for name in self.files}
        return replace(self, task=task, files={name: text for name, text in self.files.items() if is_kept[name]})

    @cached_property
    def image_processor(self) -> Any:
        return self._load("AutoImageProcessor", backend="pil")

    @cached_property
    def tokenizer(self) -> Any:
        return self._load("AutoTokenizer")

    @cached_property
    def feature_extractor(self) -> Any:
        return self._load("AutoFeatureExtractor")

    def write(self, folder: Path) -> None:
        for name, text in self.files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(text.encode())

    def register_code(self, name: str, is_trusted: bool) -> None:
        """Import the model's own Python files, if it has any, so that transformers can build it."""
        if not any(file.endswith(".py") for file in self.files):
            return
        if not is_trusted:
            raise InputError(
                f"{name} needs custom code, which would run as you. If you trust where it came from, "
                "add --trust-code (from Python: trust_code=True)."
            )
        with quiet_transformers() as transformers, self._folder() as folder:
            find = transformers.dynamic_module_utils.get_class_from_dynamic_module
            config = find(self.config["auto_map"]["AutoConfig"], folder)
            model = find(self.config["auto_map"]["AutoModelForCausalLM"], folder)
            model.config_class = config
            transformers.AutoConfig.register(self.config["model_type"], config, exist_ok=True)
            transformers.AutoModelForCausalLM.register(config, model, exist_ok=True)

    def _load(self, auto_class: str, **options: Any) -> Any:
        with quiet_transformers() as transformers, self._folder() as folder:
            try:
                return getattr(transformers, auto_class).from_pretrained(folder, trust_remote_code=False, **options)
            except Exception as error:  # each class raises its own kinds
                cause = " ".join(str(error).replace(folder, "the model").split())[:300]
                raise InputError(
                    f"{auto_class} cannot load this model's files, which are {', '.join(self.files)} ({cause})."
                ) from error

    @contextmanager
    def _folder(self) -> Iterator[str]:
        with tempfile.TemporaryDirectory() as parent:
            folder = Path(parent, "model")  # transformers names its cache of custom code after the folder
            folder.mkdir()
            self.write(folder)
            yield str(folder)
