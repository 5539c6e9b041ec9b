# Sites train one classifier together, and no site's rows leave it.
#   trainkit run configs/private.yaml data.path=all.csv data.label=COLUMN     simulates sites that differ
#   trainkit serve coordinator configs/private.yaml data.path=sample.csv data.label=COLUMN
#   trainkit volunteer LINK --data own.csv                                    at each site
# yaml-language-server: $schema=schema.json
data:
  kind: table
  path: fruit.csv       # for a coordinator: a sample that may be shared, with every label and category
  label: fruit
  val_fraction: 0.1     # what each site holds back
model:
  kind: tabular
  hidden: [64]          # a small model loses less to the noise of DP-SGD
  dropout: 0.1
optim:
  lr: 3e-3
  betas: [0, 0.999]     # the outer step has the momentum
train:
  batch: 256
  default_checkpoint: best    # on the sample. Small sites overfit before the last round.
federated:
  local_data: true
  volunteers: 4
  rounds: 40
  local_steps: 10
  outer_lr: 1.0
  outer_momentum: 0.9
  momentum_schedule: ramp
  proximal: 0.01
  secure_aggregation: true    # the coordinator sees only the sum of the updates. It needs three sites or more.
  # sites: [north, south, east]                   # each gets its own invite. Default: site-1 to site-4
  # privacy: {epsilon: 3, delta: 1e-5, clip: 1}   # also adds noise. It needs: pip install ".[privacy]"
