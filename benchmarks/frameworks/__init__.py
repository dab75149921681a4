"""A training step in each library. A process imports only the module that it is timing."""

import importlib

# For each contestant, its module here and the options of that module's functions.
_SIDES = {
    "hotgrad": ("hotgrad_side", {}),
    "traced": ("hotgrad_side", {"traced": True}),
    "hotgrad-bf16": ("hotgrad_side", {"autocast": True}),
    "traced-bf16": ("hotgrad_side", {"traced": True, "autocast": True}),
    "torch": ("torch_side", {}),
    "compile": ("torch_side", {"backend": "inductor"}),
    "torch-bf16": ("torch_side", {"bfloat16": True}),
    "compile-bf16": ("torch_side", {"backend": "inductor", "bfloat16": True}),
    "compile-graph-bf16": ("torch_graphs", {}),
    "torch-on-hotgrad": ("torch_side", {"backend": "hotgrad"}),
    "jax": ("jax_side", {}),
    "onnxruntime": ("onnx_side", {}),
}
LIBRARIES = list(_SIDES)


def load(library):
    return importlib.import_module(f".{_SIDES[library][0]}", __name__)


def training_step(model, library, **options):
    """A function that runs forward, backward and the update, and returns the loss as a float."""
    return load(library).training_step(model, **_SIDES[library][1], **options)


def network_step(sizes, library, **options):
    """The same, for a model that is written with layers."""
    return load(library).network_step(sizes, **_SIDES[library][1], **options)


def published_step(sizes, library):
    """The same, for a pretrained model of `transformers`."""
    return load(library).published_step(sizes, **_SIDES[library][1])


def inference(sizes, library):
    """A function that returns the logits of a model in evaluation mode."""
    return load(library).inference(sizes, **_SIDES[library][1])
