"""`explain()`, which watches the GELUs of some code and says what ran for each."""

import os
import sys
import tempfile
from typing import Any

import tensorflow as tf

from tf_gelu._explain import sources, table
from tf_gelu._explain.table import Row
from tf_gelu._runtime import internals, kernels

# The graph pass appends its decisions to this file. An op could fetch them too, but running one
# would start TensorFlow before the program has configured it.
_FILE_VARIABLE = "TF_GELU_DECISIONS"
_active: list["Explanation"] = []


class Explanation:
    """Once its block has ended, `rows` holds the rows and `str()` gives the table."""

    def __init__(self, quiet: bool) -> None:
        self.rows: list[Row] = []
        self._quiet = quiet

    def __str__(self) -> str:
        return table.text(self.rows)

    def __enter__(self) -> "Explanation":
        self._seen: dict[object, list[Row]] = {}  # by eager call or by function
        self._recomputing: dict[str, str] = {}
        self._process = os.getpid()
        if not _active:
            handle, os.environ[_FILE_VARIABLE] = tempfile.mkstemp(prefix="tf_gelu")
            os.close(handle)
        self._file = open(os.environ[_FILE_VARIABLE])
        self._file.seek(0, os.SEEK_END)
        _active.append(self)
        kernels.listeners.append(self)
        internals.after_tracing.append(self._on_trace)
        return self

    def __exit__(self, *_: object) -> None:
        if os.getpid() != self._process:  # a forked child must leave the file to its parent
            return
        internals.after_tracing.remove(self._on_trace)
        kernels.listeners.remove(self)
        _active.remove(self)
        with self._file:
            decided = sources.of_decisions(self._file.read().splitlines())
        if not _active:
            os.remove(os.environ.pop(_FILE_VARIABLE))
        self.rows = table.merged(decided + [row for rows in self._seen.values() for row in rows])
        if not self._quiet:
            print(self, file=sys.stderr)

    def on_eager_call(self, op: str, form: str, dtype: tf.DType, route: kernels.EagerRoute) -> None:
        row = sources.of_eager_call(op, form, dtype, route)
        self._seen[row.layer, op, form, dtype, route] = [row]

    def on_recomputing(self, y: tf.Tensor, why_not: str) -> None:
        self._recomputing[y.op.name] = why_not

    def _on_trace(self, function: Any) -> None:
        graph = function.graph.as_graph_def(add_shapes=True)
        bodies = {f.signature.name: f.node_def for f in graph.library.function}
        traced = set[str]()
        for name, nodes in (bodies | {tf.compat.as_str(function.name): graph.node}).items():
            if name not in self._seen:
                by_name = {node.name: node for node in nodes}
                self._seen[name] = list(sources.of_graph(by_name, self._recomputing))
                traced |= by_name.keys()
        for name in traced & self._recomputing.keys():  # a cond has its branches twice by now
            del self._recomputing[name]


def explain(quiet: bool = False) -> Explanation:
    """Use it in a `with` statement, around code that traces or runs GELUs, on any thread.

    When the block ends, a table goes to standard error unless `quiet`. It says what ran for each
    GELU, what was fused and recomputed, and if not, why. A function that has run before the block
    is not traced or optimized again, and so is not seen.
    """
    return Explanation(quiet)
