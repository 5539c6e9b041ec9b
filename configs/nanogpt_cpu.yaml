# nanoGPT's published CPU recipe for Tiny Shakespeare, as a baseline.
# With no network, add: data.path=PATH/TO/input.txt
# yaml-language-server: $schema=schema.json
data:
  path: https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt
  sha256: 86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed
  tokenizer: char
  val_fraction: 0.1
model:
  kind: gpt2
  bias: false
  tie_embeddings: true
  layers: 4
  heads: 4
  width: 128
  context: 64
optim:
  kind: adamw
  lr: 1e-3
  schedule: cosine
  min_ratio: 0.1
  warmup: 100
  betas: [0.9, 0.99]
  weight_decay: 0.1
  clip: 1.0
train:
  steps: 2000
  batch: 12
  eval_examples: 240    # nanoGPT evaluates on 20 batches during training
  sample_tokens: 0      # and prints no sample
