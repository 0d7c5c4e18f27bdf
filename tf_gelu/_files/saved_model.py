"""Copies a SavedModel that was made with stock GELU, and tags each GELU in the copy."""

import collections
import os
from typing import Any

from tf_gelu._core import tag
from tf_gelu._files import folders
from tf_gelu._files.recognize import Node, data_inputs, find_gelus, producer
from tf_gelu._runtime import internals


def patch_saved_model(
    source: str | os.PathLike[str], destination: str | os.PathLike[str]
) -> collections.Counter[str]:
    """Writes a copy of a SavedModel whose GELUs run on the kernels wherever tf_gelu is imported.

    Both paths may be any that `tf.io.gfile` takes.

    Returns:
      How many GELUs of each form it tagged. One counts once for each function that contains it.

    Raises:
      FileNotFoundError: If `source` is not the folder of a SavedModel.
      FileExistsError: If `destination` exists.
      ValueError: If `destination` lies within `source`, or the graph cannot be read.
      OSError: If the copy cannot be written.
    """
    source, destination = os.fsdecode(source), os.fsdecode(destination)
    model = folders.read(source, destination)
    counts: collections.Counter[str] = collections.Counter()
    for meta_graph in model.meta_graphs:
        counts += _tag_gelus(meta_graph.graph_def.node, _v1_control_flow(meta_graph))
        for function in meta_graph.graph_def.library.function:
            counts += _tag_gelus(function.node_def, returns=function.ret)
    folders.write(model, source, destination)
    return counts


def _v1_control_flow(meta_graph: Any) -> bytes:
    """The records of TensorFlow 1's loops and conds, which list the tensors within them by name."""
    stored = meta_graph.collection_def
    records = [stored[key] for key in ("while_context", "cond_context") if key in stored]
    return b"".join(record.SerializeToString() for record in records)


def _tag_gelus(
    nodes: Any, v1_control_flow: bytes = b"", returns: Any = None
) -> collections.Counter[str]:
    """Tags the GELUs of a graph or, given its `returns`, of a function.

    A tag takes the name of the node that ended its GELU, so that signatures still find the result.
    """
    by_name = {node.name: node for node in nodes}
    tagged = _behind_tags(by_name)
    matches = [
        match
        for match in find_gelus(by_name)
        if match.output.name not in tagged
        and f"{match.output.name}:0".encode() not in v1_control_flow
    ]
    names = {match.output.name for match in matches}
    for output, x, form in matches:
        name = output.name
        while output.name in by_name:
            output.name += "/stock"
        by_name[output.name] = output
        port = "" if returns is None else f":{internals.op_schema(output.op).output_arg[0].name}:0"
        nodes.append(tag.node_def(tag.Tag("Gelu", form), name, [output.name + port, x], output))

    if returns is not None:  # within a function, a tensor's name includes that of the op's output

        def renamed(tensor: str) -> str:
            return f"{producer(tensor)}:output:0" if producer(tensor) in names else tensor

        for node in nodes:
            node.input[:] = [renamed(tensor) for tensor in node.input]
        returns.update({key: renamed(tensor) for key, tensor in returns.items()})
    return collections.Counter(match.form for match in matches)


def _behind_tags(nodes: dict[str, Node]) -> set[str]:
    """The names of the stock ops that already have a tag."""
    names = set()
    for node in nodes.values():
        if tag.op_of(node):
            # Forward ops have one result, and their operands follow it.
            result, *operands = data_inputs(node)
            pending = [result]
            while pending:
                name = producer(tensor := pending.pop())
                if tensor not in operands and name in nodes and name not in names:
                    names.add(name)
                    pending += data_inputs(nodes[name])
    return names
