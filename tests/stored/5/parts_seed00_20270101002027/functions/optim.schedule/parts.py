import torch


def mlp(width):
    return torch.nn.Linear(width, width)


def schedule(step):
    return 1 / (1 + step)
