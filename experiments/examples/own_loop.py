"""Your own model and loop, with trainkit's run folder, batches, schedule and checkpoints.

    python own_loop.py TEXT_FILE [STEPS]

`trainkit ls` shows the run. Ctrl-C or `trainkit pause` makes it save and exit.
"""

import sys
from pathlib import Path

import numpy as np
import torch.nn.functional as F
from torch import nn

from trainkit import Run, TokenBin, cosine_lr, make_adamw, pick_device, save_checkpoint, seed_all

text, steps = Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 500
lr, seed = 1e-2, 0
config = {"text": str(text), "steps": steps, "lr": lr}

seed_all(seed)
device = pick_device()
model = nn.Sequential(nn.Embedding(256, 64), nn.GELU(), nn.Linear(64, 256)).to(device)  # each byte from the last
optimizer = make_adamw(model.parameters(), lr, weight_decay=0.1)

with Run("own_loop", config, seed=seed) as run:
    np.fromfile(text, np.uint8).astype("<u2").tofile(run.dir / "train.bin")
    batches = TokenBin(run.dir / "train.bin", seq_len=64).batches(16, seed, device)
    run.set_status(total_steps=steps)
    for step in range(steps):
        for group in optimizer.param_groups:
            group["lr"] = cosine_lr(step, warmup=10, total=steps, lr=lr)
        inputs, targets = next(batches)
        loss = F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        run.log(step=step + 1, loss=loss)
        if run.stop_requested:
            break
    run.write_manifest(weights_sha256=save_checkpoint(run.dir / "checkpoint", model, config))
print(f"loss {loss.item():.3f}, saved in {run.dir}")
