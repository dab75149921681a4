"""Stands in for cuDNN's frontend, on the simulated GPU's memory and in its streams' order.

It checks what the real one assumes, and computes in float64. Like the real one, it lets a hidden
NaN spread, keeps one float32 statistic for each softmax, and uses all of its workspace.
"""

from types import SimpleNamespace

import numpy as np

from hotgrad.kernels.cuda.cudnn import checking, library
from hotgrad.kernels.cuda.runtime import driver
from hotgrad.kernels.cuda.simulator.threads import memory

WORKSPACE_BYTES = 3000
INEXACT = {"TENSOR_CORE", "DOWN_CONVERT_INPUTS", "WINOGRAD", "FFT", "eng17_"}


def bfloat16_bits(values):
    bits = np.asarray(values, np.float32).view(np.uint32).astype(np.uint64)
    nearest = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(values), 0x7FFF, nearest).astype(np.uint16)


def from_bits(bits):
    return (bits.astype(np.uint32) << 16).view(np.float32)


def _taps(x_shape, w_shape, y_shape, padding, stride, dilation):
    """For each tap and group: where it lies in the padded image, the weight and the output."""
    (outputs, inputs, *window), groups = w_shape, x_shape[1] // w_shape[1]
    axes = list(zip(x_shape[2:], window, padding, stride, dilation, strict=True))
    sides = [(n + 2 * p - d * (size - 1) - 1) // s + 1 for n, size, p, s, d in axes]
    assert list(y_shape) == [x_shape[0], outputs, *sides]
    for group, *tap in np.ndindex(groups, *window):
        pixels = [
            slice(at * d, at * d + (n - 1) * s + 1, s)
            for at, n, s, d in zip(tap, sides, stride, dilation, strict=True)
        ]
        taken, made = (slice(group * n, (group + 1) * n) for n in (inputs, outputs // groups))
        yield (slice(None), taken, *pixels), (made, slice(None), *tap), (slice(None), made)


def _padded(x, padding):
    return np.pad(x, [(0, 0), (0, 0), *((n, n) for n in padding)])


def conv_fprop(shape, x, w, **window):
    y, image = np.zeros(shape), _padded(x, window["padding"])
    for pixels, tap, made in _taps(x.shape, w.shape, shape, **window):
        y[made] += np.einsum("nchw,oc->nohw", image[pixels], w[tap], optimize=True)
    return [y]


def conv_dgrad(shape, g, w, **window):
    image, (top, left) = _padded(np.zeros(shape), window["padding"]), window["padding"]
    for pixels, tap, made in _taps(shape, w.shape, g.shape, **window):
        image[pixels] += np.einsum("nohw,oc->nchw", g[made], w[tap], optimize=True)
    return [image[:, :, top : top + shape[2], left : left + shape[3]]]


def conv_wgrad(shape, x, g, **window):
    w, image = np.zeros(shape), _padded(x, window["padding"])
    for pixels, tap, made in _taps(x.shape, shape, g.shape, **window):
        w[tap] = np.einsum("nchw,nohw->oc", image[pixels], g[made], optimize=True)
    return [w]


def _scores(q, k, bias, attn_scale, use_causal_mask):
    scores = attn_scale * q @ np.repeat(k, q.shape[1] // k.shape[1], 1).mT + bias
    return np.where(np.tri(*scores.shape[2:]), scores, -np.inf) if use_causal_mask else scores


def sdpa(_, q, k, v, bias=0, **options):
    scores = _scores(q, k, bias, **options)
    top = scores.max(-1, keepdims=True)
    weights = np.exp(scores - np.where(top == -np.inf, 0, top))
    mass = weights.sum(-1, keepdims=True)
    out = weights @ np.repeat(v, q.shape[1] // v.shape[1], 1)
    return out / np.where(mass == 0, 1, mass), top + np.log(mass)


def sdpa_backward(_, q, k, v, out, g, stats, bias=0, **options):
    group, weights = q.shape[1] // k.shape[1], np.exp(_scores(q, k, bias, **options) - stats)
    slopes = weights * (g @ np.repeat(v, group, 1).mT - (g * out).sum(-1, keepdims=True))
    slopes *= options["attn_scale"]
    by_heads = slopes.mT @ q, weights.mT @ g
    shared = [x.reshape(*k.shape[:2], group, *x.shape[2:]).sum(2) for x in by_heads]
    return slopes @ np.repeat(k, group, 1), *shared


class Tensor:
    def __init__(self, dim=None, stride=None, data_type=None):
        self.dim, self.stride, self.data_type, self.is_output = dim, stride, data_type, False

    def _with(self, **changes):
        vars(self).update(changes)
        return self

    def set_output(self, is_output):
        return self._with(is_output=is_output)

    def set_dim(self, dim):
        return self._with(dim=dim)

    def set_stride(self, stride):
        return self._with(stride=stride)

    def set_data_type(self, data_type):
        return self._with(data_type=data_type)

    def is_packed(self, *order):
        """With its axes in this order, from the innermost out."""
        sizes = [self.dim[axis] for axis in order]
        return [self.stride[axis] for axis in order] == np.cumprod([1, *sizes[:-1]]).tolist()

    def at(self, address):
        """NumPy raises if the view leaves its allocation."""
        assert not address % 16, "cuDNN assumes that addresses are aligned"
        dtype = np.dtype(np.float32 if self.data_type == "FLOAT" else np.uint16)
        steps = [dtype.itemsize * step for step in self.stride]
        return np.ndarray(self.dim, dtype, *memory.find(address), steps)


class Graph:
    def __init__(self, frontend, io_data_type, intermediate_data_type, compute_data_type, handle):
        assert intermediate_data_type == compute_data_type == "FLOAT"
        self.frontend, self.io_type, self.steps, self.excluded = frontend, io_data_type, [], set()

    def tensor(self, dim, stride, data_type):
        return Tensor(dim, stride, data_type)

    def _node(self, function, count, operands, options):
        self.function, self.operands, self.options = function, list(filter(None, operands)), options
        self.results = [Tensor() for _ in range(count)]
        return self.results if count > 1 else self.results[0]

    def conv_fprop(self, image, weight, **window):
        return self._node(conv_fprop, 1, (image, weight), window)

    def conv_dgrad(self, loss, filter, **window):
        return self._node(conv_dgrad, 1, (loss, filter), window)

    def conv_wgrad(self, image, loss, **window):
        return self._node(conv_wgrad, 1, (image, loss), window)

    def sdpa(self, q, k, v, *, generate_stats, bias=None, **options):
        return self._node(sdpa, 1 + generate_stats, (q, k, v, bias), options)

    def sdpa_backward(self, q, k, v, o, dO, stats, *, bias=None, **options):
        assert o.stride == dO.stride
        return self._node(sdpa_backward, 3, (q, k, v, o, dO, stats, bias), options)

    def validate(self):
        self.steps.append("validate")
        tensors = self.results + self.operands
        assert all(x.is_output for x in self.results)
        assert all(len(x.dim) == len(x.stride) == 4 and min(x.dim + x.stride) > 0 for x in tensors)
        if self.function not in (sdpa, sdpa_backward):
            assert all(x.data_type == self.io_type and x.is_packed(1, 3, 2, 0) for x in tensors)
            return
        (q, k, *_), is_forward = self.operands, self.function is sdpa
        stats = self.results[1] if is_forward else self.operands[5]
        assert (stats.dim, stats.data_type) == ([*q.dim[:3], 1], "FLOAT")
        masks = self.operands[3 if is_forward else 6 :]
        assert all(x.is_packed(3, 2, 1, 0) for x in (stats, *masks))
        # The real one takes a mask that is broadcast over the queries, and gives wrong gradients.
        assert all(x.dim[2:] == [q.dim[2], k.dim[2]] for x in masks)
        assert all(x.data_type == self.io_type == "BFLOAT16" for x in tensors if x is not stats)
        for x in set(tensors) - {stats, *masks}:
            assert x.stride[3] == 1 and not any(n % 8 for n in (x.dim[3], *x.stride[:3]))

    def build_operation_graph(self):
        self.steps.append("graph")

    def create_execution_plans(self, modes):
        self.steps.append("heuristics")

    def deselect_numeric_notes(self, notes):
        assert self.steps[-1] == "heuristics"
        self.excluded.update(notes)

    deselect_engines = deselect_numeric_notes

    def check_support(self):
        self.steps.append("support")
        if self.function.__name__ in self.frontend.refused:
            raise NotImplementedError("no engine supports this graph")

    def build_plans(self):
        assert self.steps == ["validate", "graph", "heuristics", "support"]
        self.steps.append("built")

    def get_workspace_size(self):
        assert self.steps[-1] == "built"
        return WORKSPACE_BYTES

    def execute(self, pointers, workspace, handle):
        assert self.steps[-1] == "built" and set(pointers) == {*self.results, *self.operands}
        room = Tensor([WORKSPACE_BYTES // 4], [1], "FLOAT").at(workspace)
        results, operands = (
            [x.at(pointers[x]) for x in xs] for xs in (self.results, self.operands)
        )
        written = [room, *results]
        for at, x in enumerate(written):
            assert not any(np.may_share_memory(x, other) for other in written[:at] + operands)
        self.frontend.executed.append(SimpleNamespace(graph=self, stream=handle.stream))
        driver.load().library.enqueue(handle.stream, lambda: self._run(room, results, operands))

    def _run(self, room, results, operands):
        room.fill(np.nan)
        if self.io_type == "FLOAT" and not self.excluded >= INEXACT:  # it rounds to TF32 unasked
            operands = [(x.view(np.uint32) + 0x1000 >> 13 << 13).view(x.dtype) for x in operands]
        with np.errstate(all="ignore"):
            given = [(from_bits(x) if x.dtype == np.uint16 else x).astype(float) for x in operands]
            made = self.function(results[0].shape, *given, **self.options)
            made = self.frontend.spoil(self.function.__name__, list(made))
            for out, values in zip(results, made, strict=False):
                out[...] = bfloat16_bits(values) if out.dtype == np.uint16 else values


class _Names:
    def __getattr__(self, name):
        return name


class Frontend:
    """It has no plans for the `refused` operations, and `spoil` may change the others' results."""

    __version__ = "stand-in"
    data_type = numerical_note = heur_mode = _Names()

    def __init__(self):
        self.executed, self.refused, self.spoil = [], set(), lambda name, results: results

    def backend_version(self):
        return 0

    def create_handle(self):
        assert not driver.load().library.captured, "making a handle may end a capture"
        return SimpleNamespace(stream=None)

    def set_stream(self, handle, stream):
        handle.stream = stream

    def pygraph(self, **options):
        return Graph(self, **options)


def install(folder):
    """Its verdicts are kept in `folder`, apart from those of the real one."""
    frontend = Frontend()
    library.frontend, checking.cache_home = lambda: frontend, lambda: folder
