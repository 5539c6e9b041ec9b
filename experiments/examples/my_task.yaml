task: my_task.py:Task
args:
  noise: 0.5
optim:
  lr: 1e-2
train:
  steps: 200
  batch: 32
  eval_every: 50
