"""Finds the GELUs in a saved graph by what they compute, so that no list of spellings is needed.

A candidate is evaluated in NumPy, as a function of one earlier tensor, and compared with each form.
Only smooth ops are followed, so a function cannot agree at the points and bend away between them.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_gelu._core import tag
from tf_gelu._core.table import OPS
from tf_gelu._formulas.plain import FORMS, TYPES, Logistic

Node = Any  # a NodeDef
Nodes = Mapping[str, Node]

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


def between(results: Sequence[str], operands: Sequence[str], nodes: Nodes) -> list[Node]:
    """The nodes that compute `results` from `operands`."""
    found: dict[str, Node] = {}
    for tensor in (pending := list(results)):  # the list grows
        name = producer(tensor)
        if tensor not in operands and name in nodes and name not in found:
            found[name] = nodes[name]
            pending += data_inputs(nodes[name])
    return list(found.values())


def find_untagged_gelus(nodes: Nodes) -> Iterator[Match]:
    tagged = set()
    for node in nodes.values():
        if op := OPS.get(tag.op_of(node) or ""):
            inputs, count = data_inputs(node), op.num_results
            tagged |= {inner.name for inner in between(inputs[:count], inputs[count:], nodes)}
    for node in nodes.values():
        dtype = node.op in _SMOOTH and node.op != "Identity" and tf.as_dtype(node.attr["T"].type)
        if dtype not in TYPES or node.name in tagged:
            continue
        with np.errstate(all="ignore"):
            for x in _candidate_inputs(node, nodes):
                if form := _form_of(_evaluate(node.name, x, nodes), dtype):
                    # In gelu(x) * 1.0, it is the inner node that ends the GELU.
                    before = (_evaluate(tensor, x, nodes) for tensor in data_inputs(node))
                    if all(_form_of(values, dtype) != form for values in before):
                        yield Match(node, x, form)
                    break


def _producer_of(tensor: str, nodes: Nodes) -> Node | None:
    """This sees through the IdentityN with which `tf.tanh` gets a better gradient in float64."""
    node = nodes.get(producer(tensor))
    if node and node.op == "IdentityN" and node.attr["T"].list.type == [tf.float64] * 2:
        inner = nodes.get(producer(node.input[0]))
        if inner and inner.op == "Tanh" and (":" not in tensor or tensor.endswith(":0")):
            return inner
    return node


def _candidate_inputs(output: Node, nodes: Nodes) -> list[str]:
    """The nearby tensors that are read twice on the way to `output`, as the x in x * F(x) is."""
    tensors, visited = data_inputs(output), {output.name}
    for tensor in tensors:  # breadth first: the list grows
        node = _producer_of(tensor, nodes)
        if node and node.op in _SMOOTH and node.name not in visited and len(visited) < MOST_NODES:
            visited.add(node.name)
            tensors += data_inputs(node)
    if not any(nodes[name].op in _TRANSCENDENTAL for name in visited):
        return []
    return [tensor for tensor in dict.fromkeys(tensors) if tensors.count(tensor) > 1]


def _evaluate(output: str, x: str, nodes: Nodes) -> Any:
    """`output` with POINTS for `x`, or None if it is not a smooth function of `x` alone."""

    @functools.cache
    def value(tensor: str, depth: int) -> Any:
        node = _producer_of(tensor, nodes)
        if tensor == x:
            return POINTS
        if node is None or depth > MOST_NODES:
            return None
        if node.op == "Const":
            return _number(node.attr["value"].tensor, _shape_of(x, nodes))
        if node.op == "OnesLike" and node.input[0] == x:
            return np.float64(1)
        if node.op == "Fill" and (shape := nodes.get(producer(node.input[0]))):
            fits = shape.op == "Shape" and shape.input[0] == x
            return value(node.input[1], depth + 1) if fits else None
        result_type = "DstT" if node.op == "Cast" else "T"
        if node.op not in _ON_CONSTANTS or tf.as_dtype(node.attr[result_type].type) not in TYPES:
            return None
        inputs = [value(name, depth + 1) for name in data_inputs(node)]
        if any(v is None for v in inputs):
            return None
        if not any(np.ndim(v) for v in inputs):
            return _ON_CONSTANTS[node.op](*inputs)
        smooth = node.op in _SMOOTH and not (node.op == "Pow" and np.any(inputs[1] % 1))
        return _SMOOTH[node.op](*inputs) if smooth else None

    return value(output, 0)


def _shape_of(tensor: str, nodes: Nodes) -> tf.TensorShape:
    node = nodes.get(producer(tensor))
    shapes = (
        node.attr["_output_shapes"].list.shape if node and "_output_shapes" in node.attr else []
    )
    return tf.TensorShape(shapes[0] if len(shapes) == 1 else None)


def _number(constant: Any, x_shape: tf.TensorShape) -> Any:
    """The one number in a constant, unless its shape could make the result larger than x."""
    sizes = [dim.size for dim in constant.tensor_shape.dim]
    if sizes and (
        len(sizes) > (x_shape.rank or 0)
        or any(size not in (1, own) for size, own in zip(sizes[::-1], x_shape[::-1], strict=False))
    ):
        return None
    numbers: Any = np.unique(tf.make_ndarray(constant)) if constant.dtype != tf.string else []
    return np.float64(numbers[0]) if len(numbers) == 1 else None


def _form_of(values: Any, dtype: tf.DType) -> str | None:
    """The form that has these values at POINTS, with constants of six digits or of 16 bits."""
    if values is None:
        return None
    rounding = {tf.float16: 2.0**-10, tf.bfloat16: 2.0**-7}.get(dtype, 6e-6)
    for name, expected in _expected().items():
        # An error in a constant shows in the distance from ReLU, and more so further out.
        distance = np.abs(expected - np.maximum(POINTS, 0))
        allowed = rounding * (1 + POINTS**2) * distance + 1e-13 * np.abs(POINTS)
        if np.all(np.abs(values - expected) <= allowed):
            return name
    return None


@functools.cache
def _expected() -> dict[str, np.ndarray]:
    def cdf(form: Any) -> Any:
        if isinstance(form, Logistic):
            return _SMOOTH["Sigmoid"](form.argument(POINTS)[0])
        return _SMOOTH["Erfc"](-POINTS * math.sqrt(0.5)) / 2

    return {name: POINTS * cdf(form) for name, form in FORMS.items()}
