import torch

import trainkit


class Line(trainkit.Task):
    train_size = val_size = 8

    def build_model(self):
        return torch.nn.Linear(1, 1)

    def train_batch(self, indices, epochs):
        return self.val_batch(indices)

    def val_batch(self, indices):
        x = torch.tensor(indices)[:, None] / 8
        return x, 2 * x

    def loss(self, model, batch):
        return (model(batch[0]) - batch[1]).square().sum(), len(batch[0])
