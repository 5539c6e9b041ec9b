# Trains a language model on text, by characters, in about a minute.
# It needs no network.
# `trainkit run configs/char_lm.yaml --dry-run` shows every key.
# yaml-language-server: $schema=schema.json
data:
  # path: my_text.txt   # a file, folder or glob; default: Python's own language reference
  tokenizer: char       # or byte, bpe, a Hub name, a tokenizer.json
model:
  layers: 2
  heads: 4
  width: 80
  mlp_width: 160
  context: 64
  rope_theta: 100
  zero_init: true
optim:
  kind: muon
  lr: 0.03              # Muon's learning rate, for the blocks
  embedding_lr: 0.05    # AdamW's, for the embedding
  adamw_lr: 0.008       # AdamW's, for the head and the norms
  weight_decay: 0.05
  newton_schulz_steps: 4
  schedule: linear
  decay_fraction: 0.7   # constant at first, then decaying to zero
  min_ratio: 0
  warmup: 0
train:
  steps: 800
  batch: 16
