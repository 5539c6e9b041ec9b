# Predicts a numeric column of a table.
# For your own, add: data.path=my.csv data.label=COLUMN
# yaml-language-server: $schema=schema.json
objective: regression   # without it, a numeric column with few distinct values is treated as classes
data:
  kind: table
  path: fruit.csv       # made-up measurements, to show the format
  label: weight_g
  val_fraction: 0.2
model:
  kind: mlp
  hidden: [64]
optim:
  lr: 3e-3
train:
  steps: 150
  batch: 32
  eval_every: 50
