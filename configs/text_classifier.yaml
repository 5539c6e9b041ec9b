# Predicts a class, tags or a number from a column of text, with a pretrained encoder.
# It needs the extra: pip install ".[transformers]"
# Give your table: data.path=my.csv data.label=COLUMN
# yaml-language-server: $schema=schema.json
data:
  kind: table
  path: texts.csv
  label: label
  val_fraction: 0.1
model:
  pretrained: sentence-transformers/all-MiniLM-L6-v2   # or distilbert/distilbert-base-uncased, ...
  mean_pooling: true
  context: 128          # longer texts are cut, with a note
optim:
  lr: 1e-4              # for a larger model 5e-5; with model.lora or model.freeze_encoder 1e-3
  head_lr: 5e-3
  weight_decay: 0.01
train:
  fit_head_first: true  # then everything trains, for a number of steps that follows from the table's size
  batch: 16
  default_checkpoint: best
