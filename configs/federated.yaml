# Volunteers train one language model, from terminals or browser tabs.
#   trainkit run configs/federated.yaml                  volunteers in this process: about a minute on two cores
#   trainkit aggregate --round 12                        recomputes a round, and checks its hash
#   trainkit serve coordinator configs/federated.yaml    real volunteers, in a terminal or a tab
# yaml-language-server: $schema=schema.json
model:
  layers: 2
  heads: 4
  width: 64
  mlp_width: 128
  context: 64
  rope_theta: 100
optim:                  # each volunteer's local optimizer
  lr: 4e-3
  schedule: linear
  decay_fraction: 0.5
  warmup: 10
train:
  batch: 8              # per volunteer
  eval_examples: 64     # every update is evaluated on these before it is accepted
federated:
  volunteers: 4
  rounds: 20
  local_steps: 20
  aggregator: mean      # for untrusted volunteers: trimmed_mean
  outer_optimizer: muon
  outer_lr: 1.2
  outer_momentum: 0.7
  momentum_schedule: ramp
  # compress: sparse    # for a slow connection; a model this small then needs more rounds
