"""A small model and its training step, for the tests of what a traced function captures."""

import hotgrad as hg
from hotgrad import nn

X = hg.tensor([[0.5, -1.0], [2.0, 3.0]])
LABELS = hg.tensor([0, 1])


def thrice(f, *args):
    return [f(*args) for _ in range(3)]


class Net(nn.Module):
    def __init__(self):
        self.body = nn.Sequential(nn.Linear(2, 4), nn.ReLU())
        self.dropout, self.head = nn.Dropout(0.5), nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.dropout(self.body(x)))


def train_step(model, opt, labels=LABELS):
    with hg.GradientTape() as tape:
        loss = hg.softmax_cross_entropy(model(X), labels)
    opt.step(tape.gradient(loss, opt.params))
    return loss
