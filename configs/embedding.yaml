# Fine-tunes an embedding model for search, on pairs of texts that match.
# It needs the extra: pip install ".[transformers]"
# Give your pairs, such as anchor and positive, or question and passage: data.path=my.jsonl
# yaml-language-server: $schema=schema.json
data:
  kind: pairs
  path: pairs.jsonl
model:
  pretrained: sentence-transformers/all-MiniLM-L6-v2   # or intfloat/e5-small-v2, ...
optim:
  lr: 7e-5              # for a larger model 2e-5; with model.lora 1e-3
  weight_decay: 0.01
  min_ratio: 0
train:
  batch: 32             # the other pairs of a batch are a query's negatives; micro_batch saves memory and keeps them
  default_checkpoint: best
