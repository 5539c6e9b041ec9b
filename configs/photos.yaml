# Classifies photos, with a pretrained backbone.
# It needs the extra: pip install ".[transformers]"
# Give a folder that holds a folder for each class: data.path=my_photos
# yaml-language-server: $schema=schema.json
data:
  kind: images
  path: photos
  val_fraction: 0.2
model:
  pretrained: facebook/dinov2-small   # or microsoft/resnet-50, google/vit-base-patch16-224, ...
  freeze_encoder: true  # only a linear head trains. With false, lower the learning rate to 2e-5.
optim:
  lr: 3e-4
train:
  epochs: 30
  batch: 32
