# Fine-tunes a chat model with LoRA, on instructions such as an Alpaca file.
# The example data teaches it to answer in two sentences, as a ship's captain. For your own: data.path=my.json
# It downloads the model once (270 MB), and then takes a few minutes on two cores. Before and after:
#   trainkit sample HuggingFaceTB/SmolLM2-135M-Instruct --chat --prompt "How do bees make honey?" --tokens 80
#   trainkit run configs/finetune.yaml
#   trainkit sample finetune --chat --prompt "How do bees make honey?"
# yaml-language-server: $schema=schema.json
data:
  kind: chat
  path: captain.jsonl
model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 8}       # without this line, all the weights train: then lower the learning rate to 5e-5
optim:
  lr: 1e-3
train:                  # the steps and the context follow from the data. To choose: train.epochs=1 model.context=2048
  batch: 4
  save_every: 20
  sample_tokens: 60
