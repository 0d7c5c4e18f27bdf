"""Teaches tf2onnx our formulas, if and when something imports it.

It has no Erfc or Bitcast, and for those it writes an invalid file and reports no error.
"""

import functools
import math
from types import ModuleType
from typing import Any

import numpy as np
import wrapt

from tf_gelu._coefficients import MILLS_RATIO


class _Builder:
    """Adds ONNX nodes in the place of a tf2onnx `node`. Numbers become constants of its type."""

    def __init__(self, graph: Any, node: Any) -> None:
        from tf2onnx import utils

        self.graph, self.node, self.unique = graph, node, utils.make_name
        self.dtype = utils.map_onnx_to_numpy_type(graph.get_dtype(node.output[0]))

    def __call__(self, op: str, *inputs: str | float, **attributes: Any) -> str:
        names = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        return str(self.graph.make_node(op, names, attributes).output[0])

    def finish(self, result: str) -> None:
        self.node.type = "Identity"
        self.node.attr.clear()
        self.graph.replace_inputs(self.node, [result])

    def _constant(self, x: float) -> str:
        return str(self.graph.make_const(self.unique("gelu"), np.array(x, self.dtype)).output[0])


class _Erfc:
    @classmethod
    def version_9(cls, graph: Any, node: Any, **_: Any) -> None:
        make = _Builder(graph, node)
        if make.dtype == np.float64:
            make.finish(_erfc_without_erf(make, node.input[0]))
        elif x := _gelu_input(node):  # the spelling that ONNX Runtime runs as one node
            _move_bias_to_product(graph, node)
            make.finish(make("Add", make("Erf", make("Div", x, math.sqrt(2))), 1))
        else:
            make.finish(make("Sub", 1, make("Erf", node.input[0])))


def _gelu_input(erfc: Any) -> str | None:
    """x, if the node is erfc(-x * sqrt(1/2))."""
    if erfc.inputs[0].type != "Mul":
        return None
    negation, constant = erfc.inputs[0].inputs
    if negation.type != "Neg" or not constant.is_const():
        return None
    factor = constant.get_tensor_value(as_list=False)
    return negation.input[0] if factor.ndim == 0 and factor == factor.dtype.type(0.5**0.5) else None


class _Unchanged:
    """Tanh and Sigmoid need no conversion. They show where a GELU may be."""

    @classmethod
    def version_9(cls, graph: Any, node: Any, **_: Any) -> None:
        _move_bias_to_product(graph, node)


def _move_bias_to_product(graph: Any, node: Any) -> None:
    """Swaps the bias of the x before `node` with the Reshape that ends a tensordot.

    Behind that Reshape, ONNX Runtime can fuse the bias neither into the product nor into the GELU.
    """
    for _ in range(3):  # the most steps back to x, in tanh(c * (x + k * x^3))
        node = next((n for n in node.inputs if n and not n.is_const()), node)
        reshape, bias = node.inputs if node.type == "Add" else (None, None)
        if not (reshape and reshape.type == "Reshape" and bias and bias.is_const()):
            continue
        flat, length = graph.get_shape(reshape.input[0]), graph.get_shape(bias.output[0])
        shaped = graph.get_shape(reshape.output[0])
        if flat and shaped and flat[-1:] == shaped[-1:] == length:
            biased = graph.make_node("Add", [reshape.input[0], bias.output[0]])
            node.type = "Reshape"
            graph.replace_inputs(node, [biased.output[0], reshape.input[1]])
        return


def _erfc_without_erf(make: _Builder, z: str) -> str:
    """ONNX Runtime has no Erf for float64, so this takes the way of tf_gelu/_xla_forms.py."""
    center, *coefficients = MILLS_RATIO["float64"]
    v = make("Div", math.sqrt(8), make("Add", make("Abs", z), math.sqrt(8)))
    t = make("Sub", 1 - center, v)
    polynomial: Any = functools.reduce(
        lambda total, c: make("Add", make("Mul", total, t), c), list[Any](reversed(coefficients))
    )
    ratio = make("Mul", v, make("Add", make("Mul", make("Sub", 1, v), polynomial), 0.5))
    tail = make("Mul", make("Mul", make("Exp", make("Neg", make("Mul", z, z))), ratio), 2)
    return make("Where", make("Less", z, 0), make("Sub", 2, tail), tail)


class _Bitcast:
    """The two in the formulas for XLA, which turn a whole number into that power of two."""

    @classmethod
    def version_9(cls, graph: Any, node: Any, **_: Any) -> None:
        if "low_bits" not in node.name and "power_of_two" not in node.name:
            raise ValueError(f"ONNX has no Bitcast, which {node.name} needs.")
        make = _Builder(graph, node)
        bits = make("Cast", node.input[0], to=graph.get_dtype(node.output[0]))
        info = np.finfo(f"f{np.dtype(make.dtype).itemsize}")
        if "low_bits" in node.name:
            make.finish(make("Sub", bits, 2**info.nmant))
        else:
            exponent = make("Sub", make("Mul", bits, 2.0**-info.nmant), info.maxexp - 1)
            make.finish(make("Pow", 2, exponent))


def _register(_: ModuleType) -> None:
    from tf2onnx.handler import tf_op

    for op, handler in {
        "Erfc": _Erfc,
        "Bitcast": _Bitcast,
        "Tanh": _Unchanged,
        "Sigmoid": _Unchanged,
    }.items():
        tf_op(op)(handler)


wrapt.register_post_import_hook(_register, "tf2onnx.onnx_opset")
