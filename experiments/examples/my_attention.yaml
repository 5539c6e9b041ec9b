model:
  kind: my_attention.py:build
  context: 32
  args:
    fade: true
optim:
  lr: 1e-2
train:
  steps: 150
  batch: 16
  eval_every: 25
