"""Work for the contenders outside TensorFlow. Each imports its library only when it runs."""

import os
from importlib import import_module
from typing import Any

import numpy as np

from benchmarks import data
from benchmarks.timing import Work
from verify import reference


def _to_torch(array: np.ndarray) -> Any:
    import torch

    return torch.tensor(array.astype(np.promote_types(array.dtype, np.float32))).to(
        getattr(torch, array.dtype.name)
    )


def torch_kernel(form: str, dtype: str, backward: bool, size: int, inputs: str) -> Work | None:
    import torch

    if form == "quick":
        return None
    x, g = _to_torch(data.array(size, dtype, inputs)), _to_torch(data.array(size, dtype, seed=1))
    if backward:
        return lambda: torch.ops.aten.gelu_backward(g, x, approximate=form)
    return lambda: torch.nn.functional.gelu(x, approximate=form)


def torch_fused(op: str, form: str, dtype: str, size: int, columns: int) -> Work:
    import torch

    g, a, b = map(_to_torch, data.fused_operands(op, dtype, size, columns))
    a.requires_grad = b.requires_grad = True
    gelu = (lambda x: x * torch.sigmoid(1.702 * x)) if form == "quick" else torch.nn.GELU(form)
    return lambda: torch.autograd.grad(gelu(a) * b if op == "geglu" else gelu(a + b), (a, b), g)


def onnx_kernel(form: str, dtype: str, backward: bool, size: int, inputs: str) -> Work | None:
    from onnx import helper

    if backward or dtype not in ("float16", "float32"):
        return None
    x = data.array(size, dtype, inputs)
    node = helper.make_node("Gelu", ["x"], ["y"], approximate=form)
    if form == "quick":
        node = helper.make_node("QuickGelu", ["x"], ["y"], domain="com.microsoft", alpha=1.702)
    ends = [
        [helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), [size])]
        for n in "xy"
    ]
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(
        helper.make_graph([node], "gelu", *ends), opset_imports=opsets, ir_version=9
    )
    session = onnx_session(model.SerializeToString())
    return lambda: session.run(None, {"x": x})[0]


def onnx_session(model: str | bytes) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(os.environ["OMP_NUM_THREADS"])
    # Otherwise its threads spin on after a run, and slow the next contender down.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model, options)


def errors(module: str, builder: str, *arguments: str, form: str) -> list[float]:
    """The worst float32 error in ULPs of a kernel, in each of 80 stretches of the ramp."""
    cell = {
        "form": form,
        "dtype": "float32",
        "backward": False,
        "size": 2_000_000,
        "inputs": "ramp",
    }
    got = getattr(import_module(f"benchmarks.{module}"), builder)(*arguments, **cell)()
    ulps = reference.ulps(np.asarray(got), form, data.array(2_000_000, "float32", "ramp"), 0)
    return [float(f"{worst:.3g}") for worst in ulps.reshape(80, -1).max(1)]
