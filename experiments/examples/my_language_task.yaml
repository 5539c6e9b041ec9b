task: my_language_task.py:Doubling
model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 4, targets: [q_proj, v_proj]}
optim:
  lr: 3e-3
train:
  steps: 20
  batch: 4
  eval_every: 10
  sample_tokens: 0
