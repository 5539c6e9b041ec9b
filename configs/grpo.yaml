# Trains a chat model on a reward, by GRPO: it samples replies, and moves towards those that score higher.
# The example teaches it to answer a question about a note with the answer alone. The notes were made from templates.
# For your own prompts and reward: data.path=prompts.jsonl train.reward=my_rewards.py:score
# To go on from a fine-tuned run: model.pretrained=RUN
# yaml-language-server: $schema=schema.json
objective: reward
data:
  kind: chat
  path: notes.jsonl
model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 8}       # the reference model is then the same weights, with the adapters off
optim:
  lr: 3e-4
train:
  reward: rewards.py:short_answer
  steps: 70
  batch: 4              # prompts, each with 8 rollouts
  save_every: 10
  sample_tokens: 40
