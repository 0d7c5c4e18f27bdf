"""Rewrites a finished graph for XLA, which compiles it before the C++ graph pass could see it.

In a finished graph the results are known, and nobody can differentiate an inner tensor any more.
"""

import weakref
from collections.abc import Iterable

import tensorflow as tf
from tensorflow import Graph, Operation, Tensor

from tf_gelu._recompute import edit, nodes, rule
from tf_gelu._recompute.barriers import barrier, ones_after, why_no_barriers
from tf_gelu._recompute.dependencies import Dependencies
from tf_gelu._recompute.in_place import written_in_place
from tf_gelu._recompute.nodes import Refusal, Tagged
from tf_gelu._runtime import internals

_rewritten = weakref.WeakSet[Graph]()  # TensorFlow may finish a branch or a loop's body again


def rewrite(graph: Graph, results: Iterable[Tensor], done: Iterable[Operation] = ()) -> None:
    """`done` are the gradient tags whose GELUs have been recomputed already."""
    all_nodes = graph.get_operations()
    ours = [found for found in nodes.tagged(all_nodes) if found.for_xla]
    gradients = [found for found in ours if found.op.is_first_gradient]
    if not gradients or graph in _rewritten:
        return
    _rewritten.add(graph)
    with graph.as_default():
        done = {*done, *_recompute(graph, list(results), ours)}
        for gradient in () if why_no_barriers() else gradients:
            with edit.beside(gradient.node), graph.name_scope(f"{gradient.node.name}/"):
                if gradient.node not in done and not rule.has_second_derivative(gradient.x):
                    _separate_from_forward_pass(gradient)
                if gradient.x.dtype.size == 2 and not _is_concatenated(gradient):
                    _store_in_own_type(gradient)
        for found in nodes.tagged(graph.get_operations()):  # the recomputed copies too
            if found.for_xla and found.op.name == "Gelu" and found.x.dtype.size == 2:
                _keep_narrow(found)


def _recompute(graph: Graph, results: list[Tensor], ours: list[Tagged]) -> list[Operation]:
    """Applies the rule to each GELU. Returns the gradient tags of those that it holds for."""
    gelus = {found.node: found for found in ours if not found.op.is_gradient}
    why_not = edit.why_not_at_all()
    if any(node.type in ("Switch", "Enter") for node in graph.get_operations()):
        why_not = why_not or "its graph has the control flow of TensorFlow 1"
    if why_not:
        for gelu in gelus.values():
            edit.refuse(gelu, why_not)
        return []
    gradients = {found.node for found in ours if found.op.is_gradient}
    dependencies = Dependencies(graph, results, gradients)
    returned, written = {y.ref() for y in results}, written_in_place(dependencies.nodes)
    done = []
    for gelu in (gelus[node] for node in dependencies.nodes if node in gelus):
        try:
            plan = _without_extra_loops(rule.match(gelu, dependencies, returned, written))
        except Refusal as refusal:
            edit.refuse(gelu, str(refusal))
        else:
            edit.recompute(plan)
            done += [plan.gradient.node] if plan.gradient else []
    return done


def _is_concatenated(gradient: Tagged) -> bool:
    """Whether x is one part of a split tensor, as where one projection gives a gate and a value."""
    joins = ("ConcatV2", "Pack", "Pad", "StridedSliceGrad")
    return any(read.reader.type in joins for read in nodes.reads(gradient.result))


def _without_extra_loops(plan: edit.Plan) -> edit.Plan:
    """XLA's loop for a concatenation has one result, so it cannot write a copy of y as well.

    Then only a gate's gradient, which is computed within that loop, reads a copy. That does not
    concern a copy that must run before the GELU's gradient, since it has its own loop in any case.
    """
    if plan.apart_after is not None or not (plan.gradient and _is_concatenated(plan.gradient)):
        return plan
    if within_loop := [read for read in plan.late if read.reader.type == "Mul"]:
        return plan._replace(late=within_loop, apart_after=plan.gradient.operands[0])
    raise Refusal("its input is split from a wider tensor, so XLA would need another loop for it")


def _separate_from_forward_pass(gradient: Tagged) -> None:
    """Hides from XLA that the GELU and its derivative have the same input.

    Otherwise it computes the steps that their formulas share once, and keeps those in memory.
    """
    one, _ = ones_after(tf.zeros([], gradient.x.dtype))
    edit.set_x(gradient, gradient.x * one)


def _store_in_own_type(gradient: Tagged) -> None:
    """Keeps XLA from storing a second, float32 copy of a 16-bit gradient for a bias's sum."""
    for result in gradient.node.outputs[: gradient.op.num_results]:
        if reads := nodes.reads(result):
            stored = barrier(result)
            for reader, index, _ in reads:
                internals.set_input(reader, index, stored)


def _keep_narrow(gelu: Tagged) -> None:
    """Keeps XLA from storing a 16-bit y as float32, for a normalization or a pooling.

    Those cast y to float32, and XLA drops a cast to 16 bits that is followed by a cast back. So a
    Maximum goes between the two, which changes nothing because no GELU is below -1.
    """
    for reader, index, y in nodes.reads(gelu.result):
        if reader.type.startswith(("Cast", "MaxPool", "AvgPool")):
            with edit.beside(reader):
                narrow = tf.maximum(y, -1, name=f"{gelu.node.name}/narrow")
            internals.set_input(reader, index, narrow)
