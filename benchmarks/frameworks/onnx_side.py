"""Inference in ONNX Runtime, on the model as PyTorch exports it."""

import io
import warnings

import onnxruntime
import torch

from ..harness.machine import core_count
from .torch_side import build


def inference(sizes):
    images, exported = sizes.data()[0], io.BytesIO()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        example = (torch.from_numpy(images),)
        torch.onnx.export(build(sizes).eval(), example, exported, input_names=["x"], dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = core_count()  # its default ignores the affinity mask
    session = onnxruntime.InferenceSession(exported.getvalue(), options, ["CPUExecutionProvider"])
    return lambda: session.run(None, {"x": images})[0]
