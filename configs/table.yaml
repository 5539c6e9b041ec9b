# A classifier for a CSV or TSV file. For your own, add: data.path=my.csv data.label=COLUMN
# yaml-language-server: $schema=schema.json
data:
  kind: table
  path: fruit.csv       # made-up measurements, to show the format
  label: fruit
  val_fraction: 0.2
  # ignore: [id]        # columns that are not inputs
model:
  kind: mlp
  hidden: [64]
  dropout: 0.1
optim:
  lr: 3e-3
train:
  steps: 400
  batch: 32
  eval_every: 50
