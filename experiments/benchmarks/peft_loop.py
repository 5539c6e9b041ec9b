"""The peer of the `lora` benchmark: a plain transformers and peft loop, with the loss on the assistant's tokens."""

import json
import sys
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from trainkit.base.devices import peak_memory_bytes

name, folder, device = sys.argv[1], Path(sys.argv[2]), sys.argv[3]
dtype = torch.float32 if device == "cpu" else torch.bfloat16
tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
model = peft.get_peft_model(base, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")).to(device)


def example(line: str) -> tuple[torch.Tensor, torch.Tensor]:
    messages = json.loads(line)["messages"]
    asked = len(tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"])
    ids = tokenizer.apply_chat_template(messages)["input_ids"][:-1]  # without the line break after the turn's end
    return torch.tensor(ids), torch.tensor([-100] * asked + ids[asked:])


def batches(file: str) -> list[dict[str, torch.Tensor]]:
    examples, made = [example(line) for line in (folder / file).read_text().splitlines()], []
    for start in range(0, len(examples), 4):
        ids, labels = zip(*examples[start : start + 4], strict=True)
        parts = {"input_ids": (ids, 0), "labels": (labels, -100), "attention_mask": (map(torch.ones_like, ids), 0)}
        made.append({key: pad_sequence(list(rows), True, pad).to(device) for key, (rows, pad) in parts.items()})
    return made


@torch.no_grad()
def val_loss() -> float:
    model.eval()
    sums = [(model(**batch).loss.item(), int((batch["labels"] >= 0).sum())) for batch in batches("val.jsonl")]
    return float(sum(loss * count for loss, count in sums) / sum(count for _, count in sums))


optimizer = torch.optim.AdamW([one for one in model.parameters() if one.requires_grad], lr=1e-3)
before = val_loss()
model.train()
for batch in batches("train.jsonl"):
    model(**batch).loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
after = val_loss()
model.save_pretrained(str(folder / "adapter"))
print(json.dumps({"before": before, "after": after, "peak": peak_memory_bytes(torch.device(device))}))
