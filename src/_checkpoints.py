"""`save` and `load`: nested state in one safetensors file.

Tensors are stored under their keys, joined by "/" when nested. The metadata entry "hotgrad" holds
JSON: the format's version, and the state's tree with its plain values and its tensors' names.
"""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .autodiff import Tensor, tensor

_VERSION = 1
_DEEPEST = 100
_ENTRY = "hotgrad"
_RESERVED_NAME = "__metadata__"
_PICKLE_STARTS = (b"PK\x03\x04", b"\x80\x02\x8a\x0a")  # torch.save's zip, and its older format
_LFS_START = b"version https://git-lfs"


def save(path: str | os.PathLike[str], state: Mapping[Any, Any]) -> None:
    """Write `state`, a nested dict of tensors, arrays and plain values, as safetensors.

    The new file replaces the old one only once it is whole and on disk.
    """
    if not isinstance(state, Mapping):
        raise TypeError(
            f"save: the state must be a dict, such as model.state_dict(), "
            f"got {type(state).__name__}"
        )
    safetensors = _safetensors("save")
    arrays: dict[str, NDArray[Any]] = {}
    header = json.dumps({"version": _VERSION, "tree": _encode(state, (), arrays)})
    target = Path(os.path.realpath(path))  # write through a link instead of replacing it
    if target.exists() and not target.is_file():
        raise ValueError(f"save: {os.fspath(path)!r} exists and is not a regular file")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"save: the folder of {os.fspath(path)!r} does not exist")
    partial = target.with_name(f".{target.name[:50]}.{secrets.token_hex(6)}.partial")
    try:
        partial.touch(exist_ok=False)
        mode = (target if target.exists() else partial).stat().st_mode
        # Hugging Face's loaders ask for "format"; our layouts are PyTorch's.
        safetensors.numpy.save_file(arrays, partial, metadata={"format": "pt", _ENTRY: header})
        with open(partial, "rb+") as file:
            os.fsync(file.fileno())
        partial.chmod(mode)
        os.replace(partial, target)
    except safetensors.SafetensorError as error:
        raise OSError(f"save: could not write {os.fspath(path)!r}: {error}") from error
    finally:
        partial.unlink(missing_ok=True)
    _sync_folder(target.parent)


def load(path: str | os.PathLike[str]) -> dict[Any, Any]:
    """Read what `save` wrote, or another library's safetensors file as a flat dict.

    Tensors arrive on the CPU, with float16 and bfloat16 widened to float32.
    """
    safetensors = _safetensors("load")
    name = os.fspath(path)
    with open(name, "rb") as file:
        start = file.read(len(_LFS_START))
    try:
        with safetensors.safe_open(name, framework="np") as file:
            header = (file.metadata() or {}).get(_ENTRY)
            tensors = _read_tensors(safetensors, file, name)
    except safetensors.SafetensorError as error:
        raise ValueError(f"load: {name!r} {_diagnosis(start)} ({error})") from error
    return tensors if header is None else _rebuild(header, tensors, name)


def _safetensors(caller: str) -> Any:
    try:
        importlib.import_module("safetensors.numpy")
    except ImportError as error:
        raise ImportError(
            f"hotgrad.{caller} needs safetensors: pip install 'hotgrad[checkpoints]'"
        ) from error
    return importlib.import_module("safetensors")


def _sync_folder(folder: Path) -> None:
    # The file is already in place, and some file systems cannot sync a folder.
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _encode(value: Any, keys: tuple[str, ...], arrays: dict[str, NDArray[Any]]) -> Any:
    """The JSON form of `value`. Its tensors go into `arrays`."""
    name = "/".join(keys)
    if len(keys) > _DEEPEST:
        raise ValueError(f"save: the state contains itself, or is nested too deep, at {keys[0]!r}")
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, Mapping):
        for key in value:
            if not isinstance(key, str | int):
                raise TypeError(f"save: keys must be strings or integers, got {key!r} in {name!r}")
        return {"dict": [[k, _encode(v, (*keys, str(k)), arrays)] for k, v in value.items()]}
    if isinstance(value, list | tuple):
        items = [_encode(item, (*keys, str(index)), arrays) for index, item in enumerate(value)]
        return {"list" if isinstance(value, list) else "tuple": items}
    if not isinstance(value, Tensor):
        if not hasattr(value, "__array__"):
            raise TypeError(f"save: cannot store {name!r}, which is a {type(value).__name__}")
        try:
            value = tensor(value)
        except (TypeError, ValueError) as error:
            raise TypeError(f"save: cannot store {name!r}: {error}") from error
    while name in arrays or name == _RESERVED_NAME:  # {"a/b": x} beside {"a": {"b": y}}
        name += "'"
    arrays[name] = np.asarray(value.to("cpu").numpy(), order="C")
    return {"tensor": name}


def _decode(node: Any, tensors: dict[str, Tensor]) -> Any:
    match node:
        case {"tensor": name}:
            return tensors.pop(name)
        case {"dict": pairs}:
            return {key: _decode(item, tensors) for key, item in pairs}
        case {"list": items}:
            return [_decode(item, tensors) for item in items]
        case {"tuple": items}:
            return tuple(_decode(item, tensors) for item in items)
        case None | int() | float() | str():
            return node
    raise ValueError(f"unknown entry {node!r}")


def _rebuild(header: str, tensors: dict[str, Tensor], name: str) -> dict[Any, Any]:
    try:
        fields = json.loads(header)
        version = fields["version"]
        state = _decode(fields["tree"], tensors) if version == _VERSION else {}
        if not isinstance(state, dict):
            raise TypeError("the state is not a dict")
    except KeyError as error:
        raise ValueError(f"load: {name!r} is damaged: it lacks {error}") from error
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"load: {name!r} has damaged metadata: {error}") from error
    if version != _VERSION:
        raise ValueError(
            f"load: {name!r} has format version {version!r}, and this hotgrad reads version "
            f"{_VERSION}; upgrade hotgrad"
        )
    return state | tensors  # with any that another program added


def _read_tensors(safetensors: Any, file: Any, name: str) -> dict[str, Tensor]:
    keys = file.keys()
    kinds = {key: file.get_slice(key).get_dtype() for key in keys}
    # NumPy has no bfloat16, so those come as bytes: the upper halves of float32 values.
    raw = dict(safetensors.deserialize(Path(name).read_bytes())) if "BF16" in kinds.values() else {}
    tensors = {}
    for key, kind in kinds.items():
        try:
            if kind == "BF16":
                entry = raw.pop(key)
                bits = np.frombuffer(entry["data"], "<u2").astype(np.uint32) << 16
                tensors[key] = tensor(bits.view(np.float32).reshape(entry["shape"]))
            else:
                tensors[key] = tensor(file.get_tensor(key))
        except (TypeError, ValueError, AttributeError) as error:
            raise ValueError(f"load: cannot read {key!r} ({kind}) in {name!r}: {error}") from error
    return tensors


def _diagnosis(start: bytes) -> str:
    if start.startswith(_PICKLE_STARTS):
        return (
            "is a zip or pickle file, as torch.save writes, and only safetensors files are read; "
            "convert it with safetensors.torch.save_file"
        )
    if start == _LFS_START:
        return "is a Git LFS pointer; run 'git lfs pull' to fetch the weights"
    if start[8:9] == b"{":
        return "is truncated or damaged"
    return "is not a safetensors file" if start else "is empty"
