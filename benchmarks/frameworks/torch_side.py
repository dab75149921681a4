"""A training step in PyTorch, with a fused optimiser and channels-last images."""

import torch
import torch._dynamo  # optimisers import it anyway; done here, it counts as part of the import
from torch.nn import functional


class Ops:
    """PyTorch's functions under hotgrad's names."""

    bias_add = torch.add
    conv2d = torch.conv2d
    gelu = functional.gelu
    max_pool2d = torch.max_pool2d
    relu = torch.relu
    reshape = torch.reshape
    sigmoid = torch.sigmoid
    softmax_cross_entropy = functional.cross_entropy
    embedding = functional.embedding
    swapaxes = torch.swapaxes
    tanh = torch.tanh

    @staticmethod
    def zeros(shape, device):
        return torch.zeros(shape, device=device)

    @staticmethod
    def attention(q, k, v, causal):
        return functional.scaled_dot_product_attention(q, k, v, is_causal=causal)

    @staticmethod
    def layer_norm(x, weight, bias):
        return functional.layer_norm(x, weight.shape, weight, bias)

    @staticmethod
    def split(x, parts, axis):
        return x.chunk(parts, axis)


def _tensor(array, device="cpu"):
    layout = torch.channels_last if array.ndim == 4 else torch.contiguous_format
    return torch.from_numpy(array).to(device, copy=True, memory_format=layout)


def _descend(optimizer, loss):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def training_step(model, compiled=False, device="cpu"):
    torch.backends.cudnn.allow_tf32 = False
    weights = {name: _tensor(x, device).requires_grad_() for name, x in model.initial_weights()}
    kind = getattr(torch.optim, model.optimizer)
    optimizer = kind(weights.values(), lr=model.learning_rate, fused=True)
    inputs, labels = (_tensor(x, device) for x in model.data())

    def forward(inputs, labels):
        return model.loss(Ops, weights, inputs, labels)

    if compiled:
        torch.compiler.reset()  # or earlier models would count against the recompilation limit
        forward = torch.compile(forward, fullgraph=True, dynamic=False)

    return lambda: _descend(optimizer, forward(inputs, labels))


def sparse_step(table, ids):
    layer = torch.nn.Embedding.from_pretrained(_tensor(table), freeze=False, sparse=True)
    optimizer, ids = torch.optim.SparseAdam(layer.parameters()), _tensor(ids)
    return lambda: _descend(optimizer, layer(ids).square().sum())
