# Predicts a column of a table: its class, its tags or its value.
# For your own CSV, Parquet, Excel or JSON Lines file, add: data.path=my.csv data.label=COLUMN
# yaml-language-server: $schema=schema.json
data:
  kind: table
  path: fruit.csv       # made-up measurements, to show the format
  label: fruit
  val_fraction: 0.2     # each of the five networks holds out another fifth
model:
  kind: ensemble        # it brings its optimizer, and its batch and steps follow from the table's size
train:
  default_checkpoint: best
