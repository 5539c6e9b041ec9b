# Tiny Shakespeare, by characters. With no network, add: data.path=PATH/TO/input.txt
data:
  path: https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt
  sha256: 86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed
model:
  layers: 2
  heads: 2
  width: 64
  mlp_width: 128
  context: 64
  zero_init: true
optim:
  kind: muon
  lr: 0.03
  newton_schulz_steps: 4
  embedding_lr: 0.1
  adamw_lr: 0.02
  schedule: linear
  decay_fraction: 0.7
  min_ratio: 0
  warmup: 0
train:
  steps: 320
  batch: 16
  eval_every: 0
  save_every: 0
