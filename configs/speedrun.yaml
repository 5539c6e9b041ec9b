# Reaches the loss of nanoGPT's CPU recipe (1.89) as fast as possible.
# With no network, add: data.path=PATH/TO/input.txt
# yaml-language-server: $schema=schema.json
extends: shakespeare.yaml
model:
  layers: 1
  heads: 4
  width: 48
  mlp_width: 128
  rope_theta: 30
optim:
  lr: 0.058
  embedding_lr: 0.06
  adamw_lr: 0.02
  momentum: 0.87
  weight_decay: 0
  newton_schulz_steps: 5
  decay_fraction: 0.5
train:
  steps: 340
  batch: 28
  eval_every: 0
  save_every: 0
  sample_tokens: 100
