"""A training step in each library. A process imports only the module that it is timing."""

import importlib

# For each contestant, its module here and the options of that module's `training_step`.
_SIDES = {
    "hotgrad": ("hotgrad_side", {}),
    "traced": ("hotgrad_side", {"traced": True}),
    "torch": ("torch_side", {}),
    "compile": ("torch_side", {"compiled": True}),
    "jax": ("jax_side", {}),
}
LIBRARIES = list(_SIDES)


def load(library):
    return importlib.import_module(f".{_SIDES[library][0]}", __name__)


def training_step(model, library, **options):
    """A function that runs forward, backward and the update, and returns the loss as a float."""
    return load(library).training_step(model, **_SIDES[library][1], **options)
