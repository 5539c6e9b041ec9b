import torch

import trainkit


class Echo(trainkit.LanguageTask):
    train_size = val_size = 4

    def __init__(self, tokenizer):
        self.tokens = torch.tensor([tokenizer.encode(f"the cat {number}").ids for number in range(4)])

    def train_batch(self, indices, epochs):
        return self.val_batch(indices)

    def val_batch(self, indices):
        return (self.tokens[indices],)

    def loss(self, model, batch):
        logits = model(batch[0]).flatten(0, 1)
        return torch.nn.functional.cross_entropy(logits, batch[0].flatten(), reduction="sum"), len(logits)
