"""The peers of the `entities` and `embeddings` benchmarks: transformers' Trainer, and sentence-transformers'."""

import json
import sys
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
import yaml

kind, config_path, data_path, out = sys.argv[1:]
config = yaml.safe_load(Path(config_path).read_text())
name, optim = config["model"]["pretrained"], config["optim"]
rows = list(map(json.loads, Path(data_path).read_text().splitlines()))
arguments: dict[str, Any] = {
    "output_dir": out,
    "max_steps": config["train"]["steps"],
    "per_device_train_batch_size": config["train"]["batch"],
    "learning_rate": optim["lr"],
    "weight_decay": optim["weight_decay"],
    "warmup_steps": optim["warmup"],
    "lr_scheduler_type": "cosine",
    "save_strategy": "no",
    "report_to": [],
    "use_cpu": True,
}


def train_entities() -> None:
    labels = sorted({entity["label"] for row in rows for entity in row["entities"]})
    tags = ["O", *(f"{prefix}-{label}" for label in labels for prefix in "BI")]
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForTokenClassification.from_pretrained(name, id2label=dict(enumerate(tags)))

    def tag_of(start: int, end: int, entities: list[dict[str, Any]]) -> int:
        for entity in entities:
            if entity["start"] <= start < entity["end"]:
                return tags.index(f"{'B' if start == entity['start'] else 'I'}-{entity['label']}")
        return 0

    def example(row: dict[str, Any]) -> dict[str, Any]:
        encoded = dict(tokenizer(row["text"], return_offsets_mapping=True))
        offsets = encoded.pop("offset_mapping")
        return encoded | {"labels": [tag_of(start, end, row["entities"]) if end else -100 for start, end in offsets]}

    groups = [
        {"params": model.base_model.parameters()},
        {"params": model.classifier.parameters(), "lr": optim["head_lr"]},
    ]
    optimizer = torch.optim.AdamW(groups, optim["lr"], weight_decay=optim["weight_decay"], fused=True)
    collator = transformers.DataCollatorForTokenClassification(tokenizer)
    options = transformers.TrainingArguments(**arguments)
    examples: Any = list(map(example, rows))
    trainer = transformers.Trainer(
        model, options, collator, examples, processing_class=tokenizer, optimizers=(optimizer, None)
    )
    trainer.train()
    trainer.save_model()


def train_embedding() -> None:
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    model = st.SentenceTransformer(name, device="cpu")
    options = st.SentenceTransformerTrainingArguments(**arguments, batch_sampler="no_duplicates")
    loss = MultipleNegativesRankingLoss(model)
    st.SentenceTransformerTrainer(model, options, datasets.Dataset.from_list(rows), loss=loss).train()
    model.save(out, create_model_card=False)


train_entities() if kind == "entities" else train_embedding()
