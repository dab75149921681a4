"""The choices that users make for the GPU. Importing this loads neither Numba nor a driver."""

from __future__ import annotations

import os
from typing import Any

_CHOICES: dict[str, tuple[Any, ...]] = {
    "matmul": ("auto", "cublas", "numba"),
    "cudnn": ("auto", "always", "never"),
    "tf32": (False, True),
    "graphs": (True, False),
}


def _from_environment(name: str) -> Any:
    variable, choices = f"HOTGRAD_CUDA_{name.upper()}", _CHOICES[name]
    spellings = {str(x if isinstance(x, str) else int(x)): x for x in choices}
    if (text := os.environ.get(variable, "").strip().lower()) and text not in spellings:
        raise ValueError(f"{variable} must be one of {', '.join(spellings)}, not {text!r}")
    return spellings.get(text, choices[0])


current = {name: _from_environment(name) for name in _CHOICES}


def configure_cuda(
    *,
    matmul: str | None = None,
    cudnn: str | None = None,
    tf32: bool | None = None,
    graphs: bool | None = None,
) -> dict[str, str | bool]:
    """Change the given settings of every GPU, and return all of them.

    `matmul` is "cublas", "numba", or "auto" for cuBLAS if it can be loaded. `cudnn` says who does
    convolution and attention: "never" is our kernels, "always" is cuDNN and raises where it cannot,
    and "auto" is cuDNN where it can and is faster. `tf32` lets products and convolutions round
    float32 operands to 10 bits. `graphs` replays traced functions as CUDA graphs.
    """
    given = {"matmul": matmul, "cudnn": cudnn, "tf32": tf32, "graphs": graphs}
    for name, value in given.items():
        if value is not None and value not in _CHOICES[name]:
            raise ValueError(f"configure_cuda: {name} is one of {_CHOICES[name]}, not {value!r}")
    current.update({name: value for name, value in given.items() if value is not None})
    return dict(current)


def float32_precision() -> str:
    """The precision of a float32 product or convolution outside autocast."""
    return "tf32" if current["tf32"] else "float32"
