import collections
import contextlib
import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path
from unittest import mock

import numpy as np
import tensorflow as tf
from tensorflow.tsl.profiler.protobuf import xplane_pb2

import tf_gelu
from build_support import compiler
from build_support.config import CONFIG
from build_support.installed_tensorflow import require_tensorflow
from tf_gelu._compare import measure
from tf_gelu._runtime import internals, library

ROOT = Path(__file__).parents[1]
STOCK = {
    "none": tf.nn.gelu,
    "tanh": lambda x: tf.nn.gelu(x, True),
    "quick": lambda x: x * tf.sigmoid(1.702 * x),
}
# Without the library, results are only as accurate as stock GELU's, whose error in the tail is
# absolute. This is what float32 comparisons then allow besides their own bound.
STOCK_ERROR = 0 if library.module else 2**-15
STOCK_OPS = {"Erfc", "Exp", "Tanh", "Sigmoid", "Pow"}
# The environment of a process in which the CPU reports its peak memory, with ops in a fixed order.
MEASURES_PEAKS = {
    "TF_CPU_ALLOCATOR_USE_BFC": "true",
    "TF_ENABLE_ONEDNN_OPTS": "0",
    "TF_NUM_INTEROP_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
}
# Python's garbage collector would take a third of the time of importing TensorFlow and of tracing.
LESS_COLLECTING = "import atexit, gc; gc.set_threshold(200_000); atexit.register(gc.freeze)"
exec(LESS_COLLECTING)


def tensor_peaks(steps):
    """Each step's peak in tensors alone. The heap's scratch space is sampled, and so varies."""
    with mock.patch.object(measure, "_peak_of_heap", contextlib.nullcontext):
        peaks = measure.peak_bytes(steps, "CPU:0", rounds=3)
    return {who: np.median(sizes) for who, sizes in peaks.items()}


def fits_stocks_peak(step_with):
    """Whether a step needs at most 2% more memory with our GELU, in one of a few traces.

    Each trace may run its ops in another order, which moves either peak by up to a fifth. A fault
    of ours shows in every trace.
    """
    for _ in range(8):
        peaks = tensor_peaks({"ours": step_with(tf_gelu.gelu), "stock": step_with(tf.nn.gelu)})
        if peaks["ours"] <= 1.02 * peaks["stock"]:
            return True
    return False


def normal(*shape, dtype="float32", seed=0, scale=2.0):
    return tf.constant((scale * np.random.default_rng(seed).normal(size=shape)).astype(dtype))


def derivatives(function, x, order):
    """[function(x), its first derivative, ...] for an elementwise function, by nested tapes."""
    if order == 0:
        return [function(x)]
    with tf.GradientTape() as tape:
        tape.watch(x)
        lower = derivatives(function, x, order - 1)
    return [*lower, tape.gradient(lower[-1], x)]


def gelu_derivatives(x, form, order):
    return derivatives(lambda x: tf_gelu.gelu(x, form), x, order)


def step_of(function, *weights):
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch([x, *weights])
            loss = tf.reduce_sum(tf.sin(function(x)))
        return loss, tape.gradient(loss, [x, *weights], unconnected_gradients="zero")

    return step


@contextlib.contextmanager
def collected_graphs():
    """Yields a list that ends up with the final nodes of each `tf.function` that has run."""
    context, functions = internals.context(), []
    context.enable_graph_collection()
    try:
        yield functions
        for function in context.export_run_metadata().function_graphs:
            functions.append([node for graph in function.partition_graphs for node in graph.node])
    finally:
        context.disable_graph_collection()


def executed_ops(action):
    """The types of the ops that run during `action`.

    The profiler misses the ops of functions on a GPU, so their graphs are counted too.
    """
    with tempfile.TemporaryDirectory() as folder:
        options = tf.profiler.experimental.ProfilerOptions(host_tracer_level=3)
        with tf.profiler.experimental.Profile(folder, options), collected_graphs() as functions:
            action()
        space = xplane_pb2.XSpace.FromString(next(Path(folder).rglob("*.xplane.pb")).read_bytes())
    on_gpu = op_types(node for nodes in functions for node in nodes if "GPU" in node.device)
    names = [
        plane.event_metadata[event.metadata_id].name
        for plane in space.planes
        for line in plane.lines
        for event in line.events
    ]
    return on_gpu | collections.Counter(
        name.split("#")[0].rpartition(":")[2].strip() for name in names
    )


def assert_fused(action, *ops):
    """Runs `action`, and where there are kernels, checks that `ops` ran and no stock formula."""
    if not library.module:
        action()
        return
    ran = executed_ops(action)
    assert set(ops) <= set(ran)
    assert not STOCK_OPS & set(ran)


def rewritten(function, *arguments):
    """The nodes that TensorFlow runs for a `tf.function`, once all graph passes are done."""
    with collected_graphs() as functions:
        function(*arguments)
    return functions[-1]


def op_types(nodes):
    """Counts the nodes that compute something."""
    idle = {"_Arg", "_Retval", "Const", "Identity", "NoOp", "ReadVariableOp"}
    return collections.Counter(node.op for node in nodes if node.op not in idle)


def copies_that_run_first(nodes):
    """Counts the GELUs that wait for a gradient of ours, whose readers wait for them in turn."""
    gradients = {node.name for node in nodes if node.op.endswith(("GeluGrad", "GegluGrad"))}
    copies = {f"^{n.name}" for n in nodes if "Ge" in n.op and gradients & {x[1:] for x in n.input}}
    return len(copies & {name for n in nodes if gradients & {*n.input[:1]} for name in n.input})


def run_and_count(session, fetches, feeds):
    """The results of a step of a Session, and the ops that it ran."""
    metadata = tf.compat.v1.RunMetadata()
    results = session.run(
        fetches, feeds, tf.compat.v1.RunOptions(output_partition_graphs=True), metadata
    )
    return results, op_types(node for graph in metadata.partition_graphs for node in graph.node)


def transposes(ops):
    return ops["Transpose"] + ops["_MklTranspose"]  # oneDNN renames them


def fake_distribution(folder, name, version, package="tensorflow"):
    info = folder / f"{name.replace('-', '_')}-{version}.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    (info / "RECORD").write_text(f"{info.name}/METADATA,,\n{package}/__init__.py,,\n")
    (folder / package).mkdir(exist_ok=True)
    (folder / package / "__init__.py").touch()


def loading_of_plugin(source, folder):
    """Compiles a C++ file against TensorFlow, and returns the Python code that loads it."""
    tensorflow, cxx = require_tensorflow(sys.path), compiler.Compiler()
    command = cxx.command(source, *CONFIG.TENSORFLOW_FLAGS, *tensorflow.flags, "-O0")
    flags = ["-shared", f"-L{tensorflow.folder}", *CONFIG.TENSORFLOW_LIBRARIES]
    library = cxx.link([command], folder / "plugin.so", *flags)
    return f"import ctypes, tensorflow as tf; ctypes.CDLL({str(library)!r})"


def start_python(code, *arguments, first="", needs=(), cwd=ROOT, **environment):
    """TensorFlow imports some packages if it finds them, which makes its start much slower."""
    hidden = sorted({"cv2", "jax", "matplotlib", "pandas", "scipy.signal", "sklearn"} - set(needs))
    first = f"import sys; sys.modules.update(dict.fromkeys({hidden}))\n{LESS_COLLECTING}\n{first}"
    command = [sys.executable, "-c", f"{first}\n{textwrap.dedent(code)}", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, cwd=cwd, env=os.environ | environment, **pipes)


def finish(process, status=0):
    try:
        output = process.communicate(timeout=600)[0]
    finally:
        process.kill()
    assert process.returncode == status, output
    return output


def python(code, *arguments, status=0, **options):
    """Runs code in a fresh process and returns what it printed."""
    return finish(start_python(code, *arguments, **options), status)
