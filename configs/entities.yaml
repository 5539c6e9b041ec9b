# Finds names, dates or other entities in texts, with a pretrained encoder.
# It needs the extra: pip install ".[transformers]"
# Give your texts with spans, your tokens with BIO tags, or a CoNLL file: data.path=my.jsonl
# yaml-language-server: $schema=schema.json
data:
  kind: entities
  path: entities.jsonl
model:
  pretrained: sentence-transformers/all-MiniLM-L6-v2   # it ignores case; google-bert/bert-base-cased does not
  context: 128          # a longer text is read in overlapping windows
optim:
  lr: 2e-4              # for a larger model 5e-5; with model.lora 1e-3
  head_lr: 5e-3
  weight_decay: 0.01
  min_ratio: 0.3
  average: 0.3          # the model is a running average of the weights
train:
  batch: 16             # the number of steps follows from the data's size
