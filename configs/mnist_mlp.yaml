# Classifies MNIST's handwritten digits with a small MLP.
# The data is by LeCun, Cortes and Burges. For a CNN, add: model.kind=cnn
# With no network, add: data.path=IMAGES.gz data.labels=LABELS.gz
# yaml-language-server: $schema=schema.json
data:
  kind: images
  path: https://storage.googleapis.com/cvdf-datasets/mnist/train-images-idx3-ubyte.gz#md5=f68b3c2dcbeaaa9fbdd348bbdeb94873
  labels: https://storage.googleapis.com/cvdf-datasets/mnist/train-labels-idx1-ubyte.gz#md5=d53e105ee54ea40749a09fcbcd1e9432
  val_fraction: 0.2
  # Scored once, when the run ends. Another data.path drops them.
  test_path: https://storage.googleapis.com/cvdf-datasets/mnist/t10k-images-idx3-ubyte.gz#md5=9fb629c4189551a2d022fa330f9573f3
  test_labels: https://storage.googleapis.com/cvdf-datasets/mnist/t10k-labels-idx1-ubyte.gz#md5=ec29112dd5afa0611ce80d1b7f02629c
model:
  kind: mlp
  hidden: [256]
  dropout: 0.2
optim:
  lr: 3e-3
  min_ratio: 0
train:
  epochs: 12
  batch: 128
