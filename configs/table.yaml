# Predicts a column of a table: its class or, for a measurement, its value.
# For your own CSV, Parquet, Excel or JSON Lines file, add: data.path=my.csv data.label=COLUMN
# yaml-language-server: $schema=schema.json
data:
  kind: table
  path: fruit.csv       # made-up measurements, to show the format
  label: fruit
  val_fraction: 0.2
model:
  kind: tabular         # the number of steps follows from the table's size
  dropout: 0.2
optim:
  lr: 1e-3
train:
  batch: 128
  default_checkpoint: best
