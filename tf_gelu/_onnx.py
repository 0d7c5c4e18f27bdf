"""Teaches tf2onnx the Erfc op, if and when something imports tf2onnx."""

from types import ModuleType
from typing import Any

import numpy as np
import wrapt


class _Erfc:
    """Without this, tf2onnx writes an invalid file and reports no error."""

    @classmethod
    def version_9(cls, graph: Any, node: Any, **_: Any) -> None:
        from tf2onnx import utils

        dtype = utils.map_onnx_to_numpy_type(graph.get_dtype(node.output[0]))
        one = graph.make_const(utils.make_name("one"), np.ones((), dtype))
        erf = graph.make_node("Erf", node.input[:])
        node.type = "Sub"
        graph.replace_inputs(node, [one.output[0], erf.output[0]])


def _register(handler: ModuleType) -> None:
    handler.tf_op("Erfc")(_Erfc)


wrapt.register_post_import_hook(_register, "tf2onnx.handler")
