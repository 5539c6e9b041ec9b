# Fine-tunes a chat model by DPO, on chosen and rejected replies.
# The example data prefers a short and direct answer to a padded one.
# Give your own file of prompt, chosen and rejected: data.path=pairs.jsonl
# yaml-language-server: $schema=schema.json
objective: preference
data:
  kind: chat
  path: concise.jsonl
  val_fraction: 0.2
model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 8}       # the reference model is then the same weights, with the adapters off
optim:
  lr: 2e-4
  warmup: 2
train:
  steps: 16
  batch: 4
  beta: 0.1
  eval_every: 8
  save_every: 8
  sample_tokens: 40
