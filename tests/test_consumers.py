"""Where our kernels do not run, a model with our GELU runs the same ops as one with stock GELU."""

import collections
import json
import subprocess
import sys

import cv2
import numpy as np
import onnx
import onnxruntime
import openvino
import pytest
import tensorflow as tf
import tf2onnx
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

import tf_gelu
from tests.helpers import ROOT, STOCK, gelu_derivatives, normal, python
from tests.test_exports import X, run_tflite
from verify import reference

keras = tf.keras
LAYERS = {
    "Dense": (keras.layers.Dense, (4,), (4,)),
    "sequence": (keras.layers.Dense, (4,), (2, 2)),
    "Conv2D": (keras.layers.Conv2D, (4, 1), (1, 2, 2)),
}


def model_with(activation, layer="Dense", dtype="float32"):
    keras.utils.set_random_seed(0)
    make, arguments, shape = LAYERS[layer]
    hidden = make(*arguments, activation=activation, bias_initializer="normal", dtype=dtype)
    model = keras.Sequential([keras.Input(shape, dtype=dtype), hidden])
    model(inputs_of(model))
    return model


def inputs_of(model):
    return X.reshape(-1, *model.input_shape[1:]).astype(model.inputs[0].dtype)


def both(form, *arguments):
    return [model_with(f, *arguments) for f in (lambda x: tf_gelu.gelu(x, form), STOCK[form])]


def test_tensorflow_without_the_plugin(tmp_path):
    cases = [(form, "Dense", "float32") for form in reference.FORMS]
    cases += [("none", "sequence", "float32"), ("tanh", "Conv2D", "float32")]
    cases += [("none", "Dense", "bfloat16"), ("tanh", "Dense", "float16")]
    for i, case in enumerate(cases):
        for who, model in zip(("ours", "stock"), both(*case), strict=True):
            model.export(str(tmp_path / f"{i}-{who}"), verbose=False)
    output = python(
        """
        import collections, json, pathlib, sys, tensorflow as tf
        from tensorflow.python.eager.context import context

        def ops(path):
            model = tf.saved_model.load(str(path))
            (spec,) = model.serve.input_signature
            x = tf.ones([3, *spec.shape[1:]], spec.dtype)
            context().enable_graph_collection()
            model.serve(x)
            (graph,) = context().export_run_metadata().function_graphs[-1].partition_graphs
            idle = ("Const", "Identity", "NoOp")
            return sorted(node.op for node in graph.node if node.op not in idle)

        print(json.dumps({path.name: ops(path) for path in pathlib.Path(sys.argv[1]).iterdir()}))
        """,
        tmp_path,
        TF_ENABLE_ONEDNN_OPTS="1",
    )
    ran = json.loads(output.splitlines()[-1])
    for i, case in enumerate(cases):
        assert ran[f"{i}-ours"] == ran[f"{i}-stock"], case
    assert "Erfc" not in ran["0-ours"]  # oneDNN has fused it


@pytest.mark.parametrize("quantize", [False, True])
def test_tflite(form, quantize):
    (our_ops, ours), (stock_ops, stock) = (run_tflite(model, quantize) for model in both(form))
    assert our_ops == stock_ops
    np.testing.assert_allclose(ours, stock, atol=1e-6)


@pytest.mark.parametrize("layer", ["Dense", "Conv2D"])
def test_openvino(form, layer, tmp_path):
    ran = []
    for i, model in enumerate(both(form, layer)):
        model.export(str(tmp_path / str(i)), verbose=False)
        core = openvino.Core()
        precise = {"INFERENCE_PRECISION_HINT": "f32"}
        compiled = core.compile_model(core.read_model(tmp_path / str(i)), "CPU", precise)
        x = inputs_of(model)
        np.testing.assert_allclose(compiled(x)[0], model(x), atol=1e-5)
        nodes = compiled.get_runtime_model().get_ops()
        ran.append(sorted(node.get_rt_info()["layerType"].astype(str) for node in nodes))
    assert ran[0] == ran[1]


def test_opencv(tmp_path):
    model = model_with(tf_gelu.gelu_quick)
    frozen = convert_variables_to_constants_v2(tf.function(model).get_concrete_function(X))
    tf.io.write_graph(frozen.graph, str(tmp_path), "frozen.pb", as_text=False)
    network = cv2.dnn.readNetFromTensorflow(str(tmp_path / "frozen.pb"))
    network.setInput(X)
    np.testing.assert_allclose(network.forward(), model(X), atol=1e-5)


def test_freezing_keeps_a_tag_whose_operand_is_read():
    def step(x, taken):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.cond(taken, lambda: tf_gelu.gelu(x @ tf.eye(4)), lambda: x)
        return tape.gradient(y, x)

    traced = tf.function(step).get_concrete_function(tf.constant(X), tf.constant(True))
    (got,) = convert_variables_to_constants_v2(traced)(tf.constant(X), tf.constant(True))
    np.testing.assert_allclose(got, reference.derivative("none", X, 1), atol=1e-6)


def run_onnx(path, x):
    """The result, and the ops that ONNX Runtime ran for it."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(path.with_suffix(".optimized"))
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options)
    (result,) = session.run(None, {session.get_inputs()[0].name: x})
    nodes = onnx.load(options.optimized_model_filepath, format="protobuf").graph.node
    return result, collections.Counter(node.op_type for node in nodes)


@pytest.mark.parametrize("layer", ["Dense", "sequence"])
def test_onnx_runtime_runs_one_node(form, layer, tmp_path):
    model, _ = both(form, layer)
    model.add(keras.layers.Softmax())  # ONNX Runtime does not fuse a tanh form that ends a graph
    model(inputs_of(model))
    model.export(str(tmp_path / "model.onnx"), format="onnx", verbose=False)
    got, ran = run_onnx(tmp_path / "model.onnx", inputs_of(model))
    np.testing.assert_allclose(got, model(inputs_of(model)), atol=1e-5)
    fused = {"Gelu", "BiasGelu", "FastGelu", "QuickGelu"}
    assert sum(ran[op] for op in fused) == 1, ran
    assert not {"Erf", "Tanh", "Sigmoid", "Mul", "Max", "Neg", "Div", "Sub", "Add"} & set(ran), ran


def test_onnx_in_float64(form, tmp_path):
    model, _ = both(form, "Dense", "float64")
    model.export(str(tmp_path / "model.onnx"), format="onnx", verbose=False)
    got, _ = run_onnx(tmp_path / "model.onnx", 3 * inputs_of(model))
    np.testing.assert_allclose(got, model(3 * inputs_of(model)), rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_onnx_of_a_compiled_function(form, dtype, tmp_path):
    function = tf.function(lambda x: tf_gelu.gelu(x, form), jit_compile=True)
    path = tmp_path / "model.onnx"
    tf2onnx.convert.from_function(function, [tf.TensorSpec([None, 4], dtype)], output_path=path)
    got, _ = run_onnx(path, X.astype(dtype))
    np.testing.assert_allclose(got, reference.derivative(form, X), rtol=1e-5)


def test_the_onnx_command_converts_our_gelu_and_stocks(tmp_path):
    module = tf.Module()
    module.call = tf.function(
        lambda x: tf.nn.gelu(x) + tf_gelu.gelu(x), input_signature=[tf.TensorSpec([None, 4])]
    )
    tf.saved_model.save(module, str(tmp_path / "model"))
    arguments = ["--saved-model", tmp_path / "model", "--output", tmp_path / "model.onnx"]
    subprocess.run([sys.executable, "-m", "tf_gelu.to_onnx", *arguments], cwd=ROOT, check=True)
    expected = 2 * reference.derivative("none", X)
    np.testing.assert_allclose(run_onnx(tmp_path / "model.onnx", X)[0], expected, atol=1e-5)


@pytest.mark.parametrize("form", ["none", "tanh"])
def test_a_training_step_has_few_more_nodes_than_with_stock(form):
    def nodes(activation):
        def step(x, weights):
            with tf.GradientTape() as tape:
                tape.watch([x, weights])
                y = activation(x @ weights)
            return tape.gradient(y, [x, weights])

        graph = tf.function(step).get_concrete_function(normal(3, 3), normal(3, 3)).graph
        return len(graph.get_operations())

    assert nodes(lambda x: tf_gelu.gelu(x, form)) <= 1.25 * nodes(STOCK[form])


def test_only_a_product_loses_the_guard_against_minus_infinity():
    def guards(make):
        traced = tf.function(lambda x: gelu_derivatives(make(x), "none", 0))
        graph = traced.get_concrete_function(tf.TensorSpec([None, 3])).graph
        return sum(op.type in ("Maximum", "Less") for op in graph.get_operations())

    square, bias = tf.ones([3, 3]), tf.ones([3])
    assert [guards(f) for f in (lambda x: x @ square, lambda x: x @ square + bias)] == [0, 0]
    others = (lambda x: x, lambda x: x + bias, lambda x: x @ square + x, lambda x: 2 * (x @ square))
    assert [guards(f) for f in others] == [1] * 4
