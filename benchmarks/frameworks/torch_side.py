"""A training step in PyTorch, with a fused optimiser and channels-last images."""

import contextlib

import torch
import torch._dynamo  # optimisers import it anyway; done here, it counts as part of the import
from torch.nn import functional

from ..cases.networks import initial_value
from . import torch_networks

torch.backends.cudnn.allow_tf32 = False  # so that float32 means the same in both libraries


class Ops:
    """PyTorch's functions under hotgrad's names."""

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
    def dense(x, weight, bias):
        return functional.linear(x, weight.T, bias)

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


def as_tensor(array, device="cpu"):
    layout = torch.channels_last if array.ndim == 4 else torch.contiguous_format
    return torch.from_numpy(array).to(device, copy=True, memory_format=layout)


def _descend(optimizer, loss):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def training_step(model, backend=None, device="cpu", bfloat16=False):
    weights = {name: as_tensor(x, device).requires_grad_() for name, x in model.initial_weights()}
    kind = getattr(torch.optim, model.optimizer)
    optimizer = kind(weights.values(), lr=model.learning_rate, fused=True)
    inputs, labels = (as_tensor(x, device) for x in model.data())

    def forward(inputs, labels):
        with torch.autocast(device, torch.bfloat16) if bfloat16 else contextlib.nullcontext():
            return model.loss(Ops, weights, inputs, labels)

    if backend:
        torch.compiler.reset()  # or earlier models would count against the recompilation limit
        forward = torch.compile(forward, backend=backend, fullgraph=True, dynamic=False)

    return lambda: _descend(optimizer, forward(inputs, labels))


def build(sizes, layout=torch.channels_last):
    network = getattr(torch_networks, type(sizes).__name__)(sizes)
    for name, parameter in network.named_parameters():
        parameter.detach().copy_(torch.from_numpy(initial_value(name, parameter.shape)))
    return network.to(memory_format=layout)


def network_parts(sizes, backend, bfloat16, device, **adam_options):
    """The network, its optimiser, and a function that gives the loss."""
    layout = torch.contiguous_format if backend == "hotgrad" else torch.channels_last
    network = build(sizes, layout).to(device)
    optimizer = torch.optim.Adam(
        network.parameters(), lr=sizes.learning_rate, fused=True, **adam_options
    )
    inputs, labels = (as_tensor(x, device) for x in sizes.data())

    def forward(inputs, labels):
        with torch.autocast(device, torch.bfloat16, enabled=bfloat16):
            return functional.cross_entropy(network(inputs).flatten(0, -2), labels)

    if backend:
        torch.compiler.reset()
        # Inductor is faster with an LSTM outside its graph, where PyTorch's own kernel runs.
        torch._dynamo.config.allow_rnn = backend == "hotgrad"
        forward = torch.compile(forward, backend=backend, dynamic=False)

    return network, optimizer, lambda: forward(inputs, labels)


def network_step(sizes, backend=None, bfloat16=False, device="cpu"):
    _, optimizer, loss = network_parts(sizes, backend, bfloat16, device)
    return lambda: _descend(optimizer, loss())


def published_step(sizes, backend=None):
    """Without dropout, whose masks would differ between the contestants."""
    import transformers

    torch.manual_seed(0)  # for a new head
    model = getattr(transformers, sizes.kind).from_pretrained(sizes.repository).eval()
    optimizer = torch.optim.AdamW(model.parameters(), lr=sizes.learning_rate, fused=True)
    batch = {name: torch.from_numpy(array) for name, array in sizes.data().items()}
    if backend:
        torch.compiler.reset()
        model = torch.compile(model, backend=backend, dynamic=False)
    return lambda: _descend(optimizer, model(**batch).loss)


def inference(sizes):
    network, images = build(sizes).eval(), as_tensor(sizes.data()[0])
    return torch.inference_mode()(lambda: network(images).numpy())


def sparse_step(table, ids):
    layer = torch.nn.Embedding.from_pretrained(as_tensor(table), freeze=False, sparse=True)
    optimizer, ids = torch.optim.SparseAdam(layer.parameters()), as_tensor(ids)
    return lambda: _descend(optimizer, layer(ids).square().sum())
