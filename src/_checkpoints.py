"""`save` and `load`: nested state in one safetensors file.

Tensors are stored under their keys, joined by "/" when nested. The metadata entry "hotgrad" holds
JSON: the format's version, and the state's tree with its plain values and its tensors' names.
The entry "hotgrad.xxh3" holds checksums, so that damage is found when the file is loaded.
"""

from __future__ import annotations

import errno
import json
import os
from collections.abc import Mapping
from io import BufferedReader
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._imports import import_late
from ._replacing import replacing, when_not_busy
from .core.context import context
from .core.tensor import Tensor, wrap
from .core.typing import Structure
from .kernels.arrays.array import empty
from .ops.conversion import asarray, tensor

_VERSION = 1
_DEEPEST = 100
_ENTRY = "hotgrad"
_CHECKSUMS = "hotgrad.xxh3"
_CHUNK_BYTES = 1 << 18  # that are read at a time, and summed while they are still in the cache
_CHANGED = "so the file is damaged, or another program changed it and kept the metadata"
_RESERVED_NAME = "__metadata__"
_PICKLE_STARTS = (b"PK\x03\x04", b"\x80\x02\x8a\x0a")  # torch.save's zip, and its older format
_MODEL_NAMES = "model.safetensors", "model.safetensors.index.json"
_MOST_LISTED = 20
_LFS_START = b"version https://git-lfs"
_LENGTH_BYTES = 8  # a file starts with the length of its JSON header
# For each of the format's dtypes: how NumPy reads it, and the dtype of the tensor that it gives.
_DTYPES = {
    "BOOL": ("u1", "bool"),
    "U8": ("u1", "uint8"),
    "I8": ("i1", "int32"),
    "I16": ("<i2", "int32"),
    "U16": ("<u2", "int32"),
    "I32": ("<i4", "int32"),
    "U32": ("<u4", "int64"),
    "I64": ("<i8", "int64"),
    "U64": ("<u8", "int64"),
    "F8_E4M3": ("u1", "float32"),
    "F8_E5M2": ("u1", "float32"),
    "F16": ("<f2", "float32"),
    "BF16": ("<u2", "float32"),
    "F32": ("<f4", "float32"),
    "F64": ("<f8", "float64"),
}
_KINDS = {
    "b1": "BOOL",
    "u1": "U8",
    "i4": "I32",
    "i8": "I64",
    "V2": "BF16",
    "f4": "F32",
    "f8": "F64",
}


def save(path: str | os.PathLike[str], state: Mapping[Any, Structure]) -> None:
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
    # Hugging Face's loaders ask for "format"; our layouts are PyTorch's.
    metadata = {"format": "pt", _ENTRY: header, _CHECKSUMS: _checksums(header, arrays)}
    target = Path(os.path.realpath(path))  # write through a link instead of replacing it
    if target.exists() and not target.is_file():
        raise ValueError(f"save: {os.fspath(path)!r} exists and is not a regular file")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"save: the folder of {os.fspath(path)!r} does not exist")
    try:
        with replacing(target) as new:
            safetensors.numpy.save_file(arrays, new, metadata=metadata)
    except safetensors.SafetensorError as error:
        raise OSError(f"save: could not write {os.fspath(path)!r}: {error}") from error


def load(path: str | os.PathLike[str], *, widen: bool = True) -> dict[Any, Structure]:
    """Read what `save` wrote, or another library's safetensors file as a flat dict.

    Tensors arrive on the CPU. float16 and float8 are widened to float32, and so is bfloat16 unless
    `widen` is false. `path` may be the JSON index of a model that is split into several files, or
    a folder that holds `model.safetensors` or its index. A file that does not match its checksums
    raises ValueError.
    """
    name = os.fsdecode(path)
    if os.path.isdir(name):
        name = _model_in(name)
    with when_not_busy(lambda: open(name, "rb"), seconds=1) as file:
        start = file.read(len(_LFS_START))
        file.seek(0)
        # A header's length ends in zeros, whatever the file is called.
        if name.lower().endswith(".json") and start[4:9] != b"\0\0\0\0{" and start != _LFS_START:
            return _load_shards(name, _places(name, file), widen)
    return _load_file(name, widen)


def _model_in(folder: str) -> str:
    """Links are not resolved, since in Hugging Face's cache the shards lie beside the link."""
    found = [name for name in _MODEL_NAMES if os.path.lexists(os.path.join(folder, name))]
    if len(found) == 1:
        return os.path.join(folder, found[0])
    if found:
        raise ValueError(f"load: {folder!r} has both {' and '.join(found)}; pass one of those")
    message = f"load: {folder!r} has neither {' nor '.join(_MODEL_NAMES)}"
    if others := _matching(folder, "*.safetensors.index.json", "*.safetensors"):
        message += f"; pass the path of the file that you mean: {others}"
    elif pickles := _matching(folder, "*.bin", "*.pt", "*.pth", "*.ckpt"):
        message += f". Only safetensors files are read, so convert what it has: {pickles}"
    raise FileNotFoundError(message)


def _matching(folder: str, *patterns: str) -> str:
    """A list for an error. It goes two folders down, as far as the cache's `snapshots/<hash>`."""
    names = [
        str(path.relative_to(folder))
        for pattern in patterns
        for depth in range(3)
        for path in sorted(Path(folder).glob("*/" * depth + pattern))
    ]
    more = len(names) - _MOST_LISTED
    return ", ".join(names[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")


def _places(index: str, file: BufferedReader) -> dict[str, str]:
    """The file that holds each tensor."""
    try:
        content = json.load(file)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"load: {index!r} is not valid JSON: {error}") from error
    places = content.get("weight_map") if isinstance(content, dict) else None
    if not isinstance(places, dict):
        raise ValueError(f"load: {index!r} is not an index with a 'weight_map'")
    for shard in places.values():
        if not isinstance(shard, str) or not shard or os.path.basename(shard) != shard:
            raise ValueError(f"load: {index!r} names {shard!r}, which is not a file beside it")
    return places


def _load_shards(index: str, places: dict[str, str], widen: bool) -> dict[Any, Structure]:
    folder = os.path.dirname(index)
    shards = {x: _load_file(os.path.join(folder, x), widen) for x in dict.fromkeys(places.values())}
    for key, shard in places.items():
        if key not in shards[shard]:
            raise ValueError(f"load: {shard!r} lacks {key!r}, which {index!r} says that it holds")
    return {key: shards[shard][key] for key, shard in places.items()}


def _load_file(name: str, widen: bool) -> dict[Any, Structure]:
    with when_not_busy(lambda: open(name, "rb"), seconds=1) as file:
        _check_format(name, file.read(len(_LFS_START)))
        file.seek(0)
        entries = json.loads(file.read(int.from_bytes(file.read(_LENGTH_BYTES), "little")))
        metadata = entries.pop(_RESERVED_NAME, None) or {}
        header, checksums = metadata.get(_ENTRY), _expected(metadata, entries, name)
        tensors = _read_tensors(file, entries, checksums, name, widen)
    return tensors if header is None else _rebuild(header, tensors, name)


def _required(caller: str, module: str) -> ModuleType:
    try:
        return import_late(module)
    except ImportError as error:
        raise ImportError(
            f"hotgrad.{caller} needs {module.split('.')[0]}: pip install 'hotgrad[checkpoints]'"
        ) from error


def _safetensors(caller: str) -> ModuleType:
    _required(caller, "safetensors.numpy")
    return import_late("safetensors")


def _digest(caller: str, data: bytes | memoryview) -> str:
    return str(_required(caller, "xxhash").xxh3_64_hexdigest(data))


def _structure_digest(caller: str, header: str | None, specs: dict[str, list[Any]]) -> str:
    """Of all but the data: the tree with its plain values, and each tensor's dtype and shape."""
    return _digest(caller, json.dumps([header, specs], sort_keys=True).encode())


def _checksums(header: str, arrays: dict[str, NDArray[Any]]) -> str:
    specs = {key: [_KINDS[x.dtype.str[1:]], x.shape] for key, x in arrays.items()}
    sums = {key: _digest("save", x.reshape(-1).view(np.uint8).data) for key, x in arrays.items()}
    return json.dumps({"structure": _structure_digest("save", header, specs), "tensors": sums})


def _expected(metadata: dict[str, str], entries: dict[str, Any], name: str) -> dict[str, str]:
    """The checksums of the tensors' data, once that of the structure has been checked."""
    if _CHECKSUMS not in metadata:
        return {}
    try:
        fields = json.loads(metadata[_CHECKSUMS])
        structure, sums = fields["structure"], dict(fields["tensors"])
        specs = {key: [entries[key]["dtype"], entries[key]["shape"]] for key in sums}
    except KeyError as error:
        raise ValueError(f"load: {name!r} is damaged: it lacks {error}") from error
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"load: {name!r} has damaged metadata: {error}") from error
    if _structure_digest("load", metadata.get(_ENTRY), specs) != structure:
        raise ValueError(f"load: the header of {name!r} does not match its checksum, {_CHANGED}")
    return sums


def _encode(value: object, keys: tuple[str, ...], arrays: dict[str, NDArray[Any]]) -> object:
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


def _decode(node: object, tensors: dict[str, Tensor]) -> Structure:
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


def _rebuild(header: str, tensors: dict[str, Tensor], name: str) -> dict[Any, Structure]:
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


def _check_format(name: str, start: bytes) -> None:
    """Have safetensors check the header, and that the tensors fill the rest of the file."""
    safetensors = _safetensors("load")
    try:
        with safetensors.safe_open(name, framework="np"):
            pass
    except safetensors.SafetensorError as error:
        raise ValueError(f"load: {name!r} {_diagnosis(start)} ({error})") from error
    except (MemoryError, OSError) as error:
        if f"(os error {errno.ENOMEM})" not in str(error):  # Rust's errors come without `errno`
            raise
        raise MemoryError(f"load: {name!r} does not fit in memory") from error


def _read_tensors(
    file: BufferedReader, entries: dict[str, Any], checksums: dict[str, str], name: str, widen: bool
) -> dict[str, Tensor]:
    """The library's reader would keep the whole file in memory too, and panics if that runs out."""
    data_start, tensors = file.tell(), {}
    for key, entry in sorted(entries.items()):
        file.seek(data_start + entry["data_offsets"][0])
        try:
            tensors[key] = _read_tensor(
                file, entry["dtype"], entry["shape"], checksums.get(key), widen
            )
        except ValueError as error:
            raise ValueError(f"load: cannot read {_naming(key, entry, name)}: {error}") from error
        except MemoryError as error:
            tensors.clear()  # or the traceback would hold them
            raise MemoryError(f"load: no memory is left for {_naming(key, entry, name)}") from error
    return tensors


def _naming(key: str, entry: dict[str, Any], name: str) -> str:
    return f"{key!r} ({entry['dtype']}) in {name!r}"


def _read_into(target: NDArray[Any], file: BufferedReader, checksum: str | None) -> None:
    if checksum is None or target.nbytes <= _CHUNK_BYTES:
        count, found = file.readinto(target.data), checksum and _digest("load", target.data)
    else:
        memory, summing, count = target.data.cast("B"), _required("load", "xxhash").xxh3_64(), 0
        for start in range(0, len(memory), _CHUNK_BYTES):
            count += file.readinto(chunk := memory[start : start + _CHUNK_BYTES])
            summing.update(chunk)
        found = summing.hexdigest()
    if count != target.nbytes:
        raise ValueError("the file is truncated")
    if found != checksum:
        raise ValueError(f"its data does not match its checksum, {_CHANGED}")


def _read_tensor(
    file: BufferedReader, kind: str, shape: list[int], checksum: str | None, widen: bool
) -> Tensor:
    """Straight into the tensor's memory, unless the dtype has to widen."""
    if kind not in _DTYPES:
        raise ValueError("tensors cannot have this dtype")
    stored_dtype, dtype = _DTYPES[kind]
    stays_narrow = kind == "BF16" and not widen
    array = empty(tuple(shape), "bfloat16" if stays_narrow else dtype)
    values = array.numpy(writable=True).reshape(-1)
    values = values.view(np.uint16) if stays_narrow else values
    stored = values if values.dtype == stored_dtype else np.empty(values.size, stored_dtype)
    _read_into(stored, file, checksum)
    if kind.startswith("F8"):
        np.take(_float8_values(kind), stored, out=values, mode="clip")
    elif kind == "BF16" and widen:  # the upper halves of float32 values
        np.left_shift(stored, 16, out=values.view(np.uint32), dtype=np.uint32)
    elif kind == "U64" and stored.max(initial=0) >= 2**63:
        raise ValueError(f"{stored.max()} does not fit in int64")
    elif stored is not values:
        values[:] = stored
    return wrap(array) if context().device is None else asarray(wrap(array))


def _float8_values(kind: str) -> NDArray[np.float32]:
    """What each of the 256 bytes stands for. Both kinds lie within float16."""
    codes = np.arange(256, dtype=np.uint16)
    if kind == "F8_E5M2":  # the upper half of a float16
        return (codes << 8).view(np.float16).astype(np.float32)
    # Its exponent is one bit shorter than float16's, with a bias of 7 in place of 15.
    values = ((codes & 0x80) << 8 | (codes & 0x7F) << 7).view(np.float16).astype(np.float32) * 2**8
    values[codes & 0x7F == 0x7F] = np.nan
    return values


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
