data:
  path: [books.txt, notes.txt]
  weights: [3, 1]
model:
  layers: 2
  width: 32
  context: 32
  mlp: my_mlp.py:Experts
optim:
  kind: my_optimizer.py:Lion
  schedule: my_optimizer.py:wsd
  lr: 2e-3
train:
  steps: 150
  eval_every: 50
  save_every: 25
  norms_every: 10
