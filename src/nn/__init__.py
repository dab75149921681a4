"""Layers with PyTorch's names, weight layouts and initial distributions."""

from .._public import publish
from ._activations import (
    GELU,
    LeakyReLU,
    LogSoftmax,
    ReLU,
    Sigmoid,
    SiLU,
    Softmax,
    Softplus,
    Tanh,
)
from ._attention import MultiheadAttention
from ._basic import Dropout, Embedding, Flatten, Identity, Linear, Sequential
from ._convolution import AvgPool2d, Conv1d, Conv2d, MaxPool2d
from ._module import Module
from ._normalization import BatchNorm1d, BatchNorm2d, LayerNorm, RMSNorm
from ._recurrent import GRU, LSTM

__all__ = [
    "GELU",
    "GRU",
    "LSTM",
    "AvgPool2d",
    "BatchNorm1d",
    "BatchNorm2d",
    "Conv1d",
    "Conv2d",
    "Dropout",
    "Embedding",
    "Flatten",
    "Identity",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "LogSoftmax",
    "MaxPool2d",
    "Module",
    "MultiheadAttention",
    "RMSNorm",
    "ReLU",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Softplus",
    "Tanh",
]
publish(globals())
