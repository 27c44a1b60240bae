"""Train with a loss term of your own, which has a parameter."""

import torch
from torch import nn
from torch.nn import functional as F

from training import Trainer


class SharedPrototypes(nn.Module):
    """Has a clip choose as its caption does among some learned vectors."""

    def __init__(self, count, dim):
        super().__init__()
        self.prototypes = nn.Parameter(torch.randn(count, dim))

    def forward(self, pairs, config):
        audio, text, _ = pairs.embeddings  # each (global batch, dim), of unit length
        heard, read = (x @ F.normalize(self.prototypes).T for x in (audio, text))
        # Balanced over the batch, so that all prototypes stay in use.
        targets = F.normalize((20 * read.detach()).softmax(0), p=1, dim=1)
        return F.cross_entropy(10 * heard[pairs.own], targets[pairs.own], reduction="none")


if __name__ == "__main__":
    losses = ["infonce", {"class": SharedPrototypes, "weight": 0.3, "count": 16, "dim": 128}]
    data = {"train_data": "samples/train.csv", "val_data": "samples/test.csv"}
    Trainer("fast", **data, losses=losses, output="runs/prototypes").fit()
