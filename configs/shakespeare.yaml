# The best Tiny Shakespeare model that two cores train in a few minutes.
# With no network, add: data.path=PATH/TO/input.txt
# yaml-language-server: $schema=schema.json
data:
  path: https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt
  sha256: 86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed
model:
  layers: 3
  heads: 3
  width: 96
  mlp_width: 192
  context: 64
  rope_theta: 100       # a short context needs higher RoPE frequencies
  zero_init: true
optim:
  kind: muon
  lr: 0.02              # Muon's learning rate, for the blocks
  embedding_lr: 0.04    # AdamW's, for the embedding
  adamw_lr: 0.004       # AdamW's, for the head and the norms
  weight_decay: 0.07
  newton_schulz_steps: 4
  schedule: linear
  decay_fraction: 0.8   # constant for the first fifth
  min_ratio: 0
  warmup: 0
train:
  steps: 2300
  batch: 16
  eval_every: 800
  save_every: 800
