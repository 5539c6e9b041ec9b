# Trains for a few seconds, to check that everything works.
# yaml-language-server: $schema=schema.json
model:
  layers: 1
  heads: 2
  width: 32
  context: 32
optim:
  lr: 1e-2
train:
  steps: 40
  batch: 8
  eval_every: 20
  save_every: 20
  sample_tokens: 100
