"""Finds the GELUs in a saved graph by what they compute, so that no list of spellings is needed.

A candidate is evaluated in NumPy, as a function of one earlier tensor, and compared with each form.
Only smooth ops are followed, so a function cannot agree at the points and bend away between them.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_gelu._formulas.plain import FORMS, TYPES
from tf_gelu._runtime.internals import eager_mode

Node = Any  # a NodeDef

_MAGNITUDES = np.concatenate([np.geomspace(1e-3, 5, 40), [8, 30, 1e2, 1e4]])
POINTS = np.concatenate([-_MAGNITUDES, _MAGNITUDES])
MOST_NODES = 24  # in one spelling, constants aside

_TRANSCENDENTAL: dict[str, Callable[..., Any]] = {
    "Erf": np.vectorize(math.erf),
    "Erfc": np.vectorize(math.erfc),
    "Exp": np.exp,
    "Sigmoid": lambda z: 1 / (1 + np.exp(-z)),
    "Tanh": np.tanh,
}
_SMOOTH: dict[str, Any] = _TRANSCENDENTAL | {
    **dict.fromkeys(["Add", "AddV2"], np.add),
    **dict.fromkeys(["Div", "RealDiv"], np.divide),
    **{"Identity": np.positive, "Mul": np.multiply, "Neg": np.negative, "Sub": np.subtract},
    **{"Pow": np.power, "Reciprocal": np.reciprocal, "Square": np.square},
}
_ON_CONSTANTS: dict[str, Any] = _SMOOTH | {
    "Cast": np.positive,
    "Sqrt": np.sqrt,
    "Rsqrt": lambda x: x**-0.5,
}


class Match(NamedTuple):
    output: Node
    x: str  # the input, as the nodes that read it name it
    form: str


def data_inputs(node: Node) -> list[str]:
    return [name for name in node.input if not name.startswith("^")]


def producer(tensor: str) -> str:
    """The name of the node in `node`, `node:0` or, within a function, `node:output:0`."""
    return tensor.partition(":")[0]


def find_gelus(nodes: Mapping[str, Node]) -> Iterator[Match]:
    for node in nodes.values():
        dtype = node.op in _SMOOTH and node.op != "Identity" and tf.as_dtype(node.attr["T"].type)
        if dtype not in TYPES:
            continue
        with np.errstate(all="ignore"):
            for x in _candidate_inputs(node, nodes):
                if form := _form_of(_evaluate(node.name, x, nodes), dtype):
                    # In gelu(x) * 1.0, it is the inner node that ends the GELU.
                    inputs = (_evaluate(tensor, x, nodes) for tensor in data_inputs(node))
                    if all(_form_of(values, dtype) != form for values in inputs):
                        yield Match(node, x, form)
                    break


def _candidate_inputs(output: Node, nodes: Mapping[str, Node]) -> list[str]:
    """The nearby tensors that are read twice on the way to `output`, as the x in x * F(x) is."""
    tensors, visited = data_inputs(output), {output.name}
    for tensor in tensors:  # breadth first: the list grows
        node = nodes.get(producer(tensor))
        if node and node.op in _SMOOTH and node.name not in visited and len(visited) < MOST_NODES:
            visited.add(node.name)
            tensors += data_inputs(node)
    if not any(nodes[name].op in _TRANSCENDENTAL for name in visited):
        return []
    return [tensor for tensor in dict.fromkeys(tensors) if tensors.count(tensor) > 1]


def _evaluate(output: str, x: str, nodes: Mapping[str, Node]) -> Any:
    """`output` with POINTS for `x`, or None if it is not a smooth function of `x` alone."""

    @functools.cache
    def value(tensor: str, depth: int) -> Any:
        node = nodes.get(producer(tensor))
        if tensor == x:
            return POINTS
        if node is None or depth > MOST_NODES:
            return None
        if node.op == "Const":
            constant = node.attr["value"].tensor
            is_number = not constant.tensor_shape.dim and constant.dtype != tf.string
            return np.float64(tf.make_ndarray(constant)) if is_number else None
        if node.op not in _ON_CONSTANTS or (node.op == "Cast" and not _is_to_float(node)):
            return None
        inputs = [value(name, depth + 1) for name in data_inputs(node)]
        if any(v is None for v in inputs) or (node.op == "Pow" and np.any(inputs[1] % 1)):
            return None
        ops = _SMOOTH if any(np.ndim(v) for v in inputs) else _ON_CONSTANTS
        return ops[node.op](*inputs) if node.op in ops else None

    return value(output, 0)


def _is_to_float(cast: Node) -> bool:
    return tf.as_dtype(cast.attr["DstT"].type) in TYPES


def _form_of(values: Any, dtype: tf.DType) -> str | None:
    """The form that has these values at POINTS, up to the rounding of its constants in `dtype`."""
    if values is None:
        return None
    rounding = {tf.float16: 2.0**-10, tf.bfloat16: 2.0**-7}.get(dtype, 2e-6)
    for name, expected in _expected().items():
        # An error in a constant shows in the distance from ReLU, and more so further out.
        distance = np.abs(expected - np.maximum(POINTS, 0))
        allowed = rounding * (1 + POINTS**2) * distance + 1e-13 * np.abs(POINTS)
        if np.all(np.abs(values - expected) <= allowed):
            return name
    return None


@functools.cache
def _expected() -> dict[str, np.ndarray]:
    with eager_mode():
        return {name: form.value(tf.constant(POINTS)).numpy() for name, form in FORMS.items()}
