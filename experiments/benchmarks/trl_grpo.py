"""The peer of the `grpo` benchmark: TRL's GRPOTrainer, with the data, the reward and the sizes of configs/grpo.yaml."""

import json
import runpy
import sys
import time
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
import trl

from trainkit.base.devices import peak_memory_bytes

configs, folder, settings = Path(sys.argv[1]), sys.argv[2], json.loads(sys.argv[3])
short_answer = runpy.run_path(str(configs / "rewards.py"))["short_answer"]
records = [json.loads(line) for line in (configs / "notes.jsonl").read_text().splitlines()]
rows = [{"prompt": [{"role": "user", "content": record["prompt"]}], "answer": record["answer"]} for record in records]
ends: list[float] = []


def reward(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    return [short_answer(reply[0]["content"], own) for reply, own in zip(completions, answer, strict=True)]


class Clock(transformers.TrainerCallback):
    def on_step_end(self, *_: Any, **__: Any) -> None:
        ends.append(time.perf_counter())


model = transformers.AutoModelForCausalLM.from_pretrained(settings.pop("model"), dtype=torch.float32)
options = trl.GRPOConfig(folder, use_cpu=True, bf16=False, report_to=[], save_strategy="no", **settings)
trainer = trl.GRPOTrainer(
    model,
    reward,
    options,
    datasets.Dataset.from_list(rows),
    callbacks=[Clock()],
    peft_config=peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"),
)
trainer.train()
[logged] = [row for row in trainer.state.log_history if "completions/mean_length" in row]
seconds = (ends[-1] - ends[0]) / (len(ends) - 1)
peak = peak_memory_bytes(torch.device("cpu"))
print(json.dumps({"step_seconds": seconds, "peak": peak, "reply_tokens": logged["completions/mean_length"]}))
