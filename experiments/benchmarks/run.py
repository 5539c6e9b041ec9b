"""Runs the benchmarks, prints their results, and saves them with the plot in --out. Keep the machine otherwise idle."""

import argparse
import json
import os
import tempfile
from pathlib import Path

import audit
import batching
import boosting
import encoders
import federation
import finetuning
import grpo
import honesty
import learning
import lora
import pages
import race
import ray_trials
import replies
import scaling
import searching
import serving
import sites
import speech
import tables
import tabs
import throughput
import torch
from bench import Setting

from trainkit.base.devices import device_name
from trainkit.base.process import tune_allocator

BENCHMARKS = {
    "startup": scaling.startup,
    "flops": throughput.flops,
    "overhead": throughput.overhead,
    "growth": scaling.growth,
    "listing": scaling.listing,
    "race": race.measure,
    "prepare": scaling.prepare,
    "search": searching.measure,
    "ray": ray_trials.measure,
    "dashboard": pages.dashboard,
    "rounds": federation.rounds,
    "crowd": federation.crowd,
    "together": federation.together,
    "traffic": federation.traffic,
    "harm": federation.harm,
    "sites": sites.accuracy,
    "audit": audit.measure,
    "tabs": tabs.measure,
    "kernels": pages.kernels,
    "tables": tables.accuracy,
    "boosting": boosting.measure,
    "tags": tables.tags,
    "coverage": honesty.coverage,
    "later": honesty.later_months,
    "categories": tables.many_categories,
    "predicting": tables.predicting,
    "photos": finetuning.photos,
    "texts": finetuning.texts,
    "requests": finetuning.requests,
    "entities": encoders.entities,
    "embeddings": encoders.embeddings,
    "speech": speech.digits,
    "long": speech.long_recording,
    "lora": lora.measure,
    "checkpointing": lora.checkpointed,
    "qlora": lora.quantized_base,
    "instructions": replies.instructions,
    "rewards": replies.rewards,
    "grpo": grpo.measure,
    "rotated": learning.rotated,
    "decoding": serving.decoding,
    "batching": batching.measure,
    "larger": batching.larger,
    "adapters": batching.adapters,
    "sampling": batching.sampling,
    "endurance": batching.endurance,
    "pipeline": serving.pipeline,
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
parser.add_argument("--text", type=Path, help="Tiny Shakespeare. Default: download it")
parser.add_argument("--nanogpt", type=Path, help="a nanoGPT checkout; without one, the baseline is nanogpt_cpu.yaml")
parser.add_argument(
    "--peers", type=Path, help="a Python that has trainkit and the peers that docs/performance.md names"
)
parser.add_argument(
    "--data",
    type=Path,
    help="a folder with the data sets that docs/performance.md names",
)
parser.add_argument("--device", default="cpu", help="for lora")
parser.add_argument("--seeds", type=int, default=3)
parser.add_argument("--out", type=Path, default=Path("experiments/data/benchmarks"))
options = parser.parse_args()

tune_allocator()  # as the command does
options.out.mkdir(parents=True, exist_ok=True)
print(f"{device_name(torch.device('cpu'))}, {torch.get_num_threads()} threads, torch {torch.__version__}", flush=True)
for name in options.only:
    with tempfile.TemporaryDirectory(dir=options.out.resolve()) as scratch:  # a real disk: /tmp may be memory
        os.environ["TRAINKIT_DATA"] = os.environ["XDG_CONFIG_HOME"] = scratch
        nanogpt = options.nanogpt and options.nanogpt.resolve()
        results = BENCHMARKS[name](
            Setting(
                options.text,
                nanogpt,
                options.seeds,
                Path(scratch),
                options.out,
                options.peers,
                options.data,
                options.device,
            )
        )
    report = json.dumps(json.loads(json.dumps(results), parse_float=lambda number: float(f"{float(number):.4g}")))
    (options.out / f"{name}.json").write_text(report + "\n")
    print(f"{name}: {report}", flush=True)
