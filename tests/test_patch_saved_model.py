import hashlib
import math
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.compiler.tf2xla.ops.gen_xla_ops import xla_call_module

import tf_gelu
from tests.helpers import ROOT, derivatives, normal, python
from tests.test_random_graphs import v1_control_flow
from tf_gelu import _commands
from tf_gelu._files import folders
from verify import reference

ROOT_2, RATE = math.sqrt(2), math.sqrt(2 / math.pi)
ONES = {dtype: tf.ones([], dtype) for dtype in reference.TYPES}  # functions capture these
HALF, TWO = tf.constant(0.5), tf.constant(2.0)

SPELLINGS = [
    ("none", tf.nn.gelu),
    ("none", lambda x: 0.5 * x * (1 + tf.math.erf(x / ROOT_2))),
    ("none", lambda x: x * (0.5 * (1.0 + tf.math.erf(x / tf.cast(tf.sqrt(2.0), x.dtype))))),
    ("none", lambda x: (tf.math.erf((1 / ROOT_2) * x) + 1) * x / 2),
    ("none", lambda x: x - x * tf.math.erfc(x / ROOT_2) * 0.5),
    ("none", lambda x: 0.5 * x * (tf.ones_like(x) + tf.math.erf(x / 1.41421))),
    ("none", lambda x: 0.5 * x * (1 + tf.math.erf(x / tf.cast(tf.pow(2.0, 0.5), x.dtype)))),
    ("none", lambda x: tf.constant([0.5], x.dtype) * x * (1 + tf.math.erf(x / ROOT_2))),
    ("none", lambda x: 0.5 * x * (ONES[x.dtype.name] + tf.math.erf(x / ROOT_2))),
    ("tanh", lambda x: tf.nn.gelu(x, True)),
    ("tanh", lambda x: 0.5 * x * (1 + tf.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x)))),
    ("tanh", lambda x: x * tf.sigmoid(2 * RATE * (x + tf.square(x) * x * 0.044715))),
    ("quick", lambda x: x * tf.sigmoid(1.702 * x)),
    ("quick", lambda x: x / (1 + tf.exp(x * -1.702))),
    ("quick", lambda x: x * tf.sigmoid(1.702 * x) * 1.0),
]


@tf.function(input_signature=[tf.TensorSpec([None]), tf.TensorSpec([])])
def scaled(x, factor):
    return factor * x * (1 + tf.math.erf(x / ROOT_2))


LOOK_ALIKES = [
    lambda x: x * tf.sigmoid(x),
    lambda x: x * tf.sigmoid(1.7 * x),
    lambda x: 0.5 * x * (1 + tf.tanh(RATE * (x + 0.0447 * x**3))),
    lambda x: 0.5 * x * (1 + tf.math.erf(x / 1.414)),
    lambda x: 0.5 * x * (1 + tf.math.erf(tf.clip_by_value(x, -3, 3) / ROOT_2)),
    lambda x: 0.5 * tf.minimum(x, 1e6) * (1 + tf.math.erf(x / ROOT_2)),
    lambda x: x * tf.stop_gradient(tf.sigmoid(1.702 * x)),
    lambda x: x * tf.sigmoid([[1.702]] * x),
    lambda x: x * tf.sigmoid(1.702 * tf.reverse(x, [0])),
    lambda x: tf.cast(tf.raw_ops.Div(x=1, y=2), tf.float32) * x * (1 + tf.math.erf(x / ROOT_2)),
    lambda x: x * tf.sigmoid([1.702, 1.702] * x),  # it would broadcast an x of length 1
    lambda x: x * tf.sigmoid(tf.raw_ops.Fill(dims=[1, 1], value=1.702) * x),
    lambda x: scaled(x, HALF) + scaled(x, TWO),
]


def save(functions, path, dtype="float32"):
    module = tf.Module()
    module.scale = tf.Variable(tf.ones([], dtype))
    module.call = tf.function(
        lambda x: [f(x * module.scale) for f in functions],
        input_signature=[tf.TensorSpec([None], dtype)],
        autograph=False,
    )
    tf.saved_model.save(module, str(path), signatures={})
    return path


def digest(folder):
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return [(path, hashlib.sha256(path.read_bytes()).digest()) for path in files]


@pytest.mark.parametrize("dtype", reference.TYPES)
def test_every_spelling_runs_and_trains_on_the_kernels(dtype, tmp_path, has_kernels):
    source = save([f for _, f in SPELLINGS], tmp_path / "source", dtype)
    before = digest(source)
    counts = tf_gelu.patch_saved_model(source, tmp_path / "copy")
    assert counts == {"none": 9, "tanh": 3, "quick": 3}
    assert digest(source) == before

    model, x = tf.saved_model.load(str(tmp_path / "copy")), normal(50, dtype=dtype)
    for i, (form, _) in enumerate(SPELLINGS if has_kernels else []):
        with tf_gelu.count_kernels() as kernels:
            results = derivatives(lambda x, i=i: model.call(x)[i], x, 1)
        assert set(kernels) == {"Gelu", "GeluGrad"}
        for order, got in enumerate(results):
            if dtype != "float64":
                assert reference.ulps(got, form, x, order).max() <= 4
                continue
            for point, result in zip(x.numpy()[:10], got.numpy(), strict=False):
                true, term = reference.precise(form, point, order)  # `ulps` would err by more
                assert abs(true - result) <= 4 * reference.spacing(float(term), dtype)


def test_look_alikes_are_left_alone(tmp_path):
    with pytest.warns(match="No GELU was tagged .* It may have none"):
        assert not tf_gelu.patch_saved_model(save(LOOK_ALIKES, tmp_path / "a"), tmp_path / "copy")


def compiled_by_jax(x):
    """The one op that jax2tf writes. Saving it does not read the module."""
    return xla_call_module([x], version=9, module=b"", Sout=[x.shape], Tout=[x.dtype])[0]


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (tf.nn.relu, "none of the ops"),
        (lambda x: tf_gelu.geglu(x, x), "have tags already"),
        (compiled_by_jax, "XlaCallModule"),
    ],
)
def test_finding_nothing_gives_the_likely_cause(function, cause, tmp_path):
    with pytest.warns(match=cause):
        assert not tf_gelu.patch_saved_model(save([function], tmp_path / "a"), tmp_path / "copy")


def test_a_gelu_of_tensorflow_1_is_found_before_a_cond_and_left_within_one(tmp_path, has_kernels):
    v1 = tf.compat.v1
    with v1_control_flow(), tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [])
        y = tf.nn.gelu(x)
        y = tf.cond(x > 0, lambda: 2 * y, lambda: tf.nn.gelu(x, True))
        v1.saved_model.simple_save(session, str(tmp_path / "v1"), {"x": x}, {"y": y})
    assert tf_gelu.patch_saved_model(tmp_path / "v1", tmp_path / "copy") == {"none": 1}
    with tf.Graph().as_default(), v1.Session() as session, tf_gelu.count_kernels() as counts:
        v1.saved_model.load(session, ["serve"], str(tmp_path / "copy"))
        assert session.run(y.name, {x.name: 1}) == pytest.approx(2 * 0.8413447)
    assert counts["Gelu"] == has_kernels


def test_a_constant_that_the_signature_feeds_is_no_constant(tmp_path):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        x, k = v1.placeholder(tf.float32, []), tf.constant(1.702)
        inputs, outputs = {"x": x, "k": k}, {"y": x * tf.sigmoid(k * x)}
        v1.saved_model.simple_save(session, str(tmp_path / "v1"), inputs, outputs)
    with pytest.warns(match="No GELU"):
        assert not tf_gelu.patch_saved_model(tmp_path / "v1", tmp_path / "copy")


def test_the_command_line(tmp_path, monkeypatch, capfd):
    source = save([tf.nn.gelu], tmp_path / "source")
    command = [sys.executable, "-m", "tf_gelu", "patch-saved-model", source, tmp_path / "copy"]
    assert "{'none': 1}" in subprocess.check_output(command, cwd=ROOT, text=True)
    monkeypatch.setattr(sys, "argv", list(map(str, command[2:])))
    with pytest.raises(SystemExit, match="^1$"):
        _commands.main()
    assert "already exists" in capfd.readouterr().err


def test_neighbours_are_kept_and_a_second_pass_adds_nothing(tmp_path):
    def function(x):
        return tf.minimum(2 * tf.nn.gelu(tf.nn.gelu(tf.tanh(3 * x) + 1), True), 3.0)

    source, x = save([function], tmp_path / "source"), normal(50)
    assert tf_gelu.patch_saved_model(source, tmp_path / "copy") == {"none": 1, "tanh": 1}
    with pytest.warns(match="have tags already"):
        assert not tf_gelu.patch_saved_model(tmp_path / "copy", tmp_path / "again")
    model = tf.saved_model.load(str(tmp_path / "again"))
    (got,) = model.call(x)
    np.testing.assert_allclose(got, function(x), rtol=1e-5, atol=1e-6)


def test_copies_of_keras_and_v1_models_serve_with_and_without_tf_gelu(tmp_path):
    dense = tf.keras.layers.Dense(1, "gelu", kernel_initializer="ones")
    tf.keras.Sequential([tf.keras.Input((1,), name="x"), dense]).export(
        str(tmp_path / "keras"), verbose=False
    )
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        x = tf.compat.v1.placeholder(tf.float32, [None, 1])
        y = tf.nn.gelu(x)
        tf.compat.v1.saved_model.simple_save(session, str(tmp_path / "v1"), {"x": x}, {"y": y})
    for name in ("keras", "v1"):
        assert set(tf_gelu.patch_saved_model(tmp_path / name, tmp_path / f"{name}-copy")) == {
            "none"
        }
    read = tf.saved_model.experimental.read_fingerprint
    checksums = {
        read(str(tmp_path / name)).saved_model_checksum for name in ("keras", "keras-copy")
    }
    assert len(checksums) == 2
    python(
        """
        import sys, tensorflow as tf

        def serve():
            for name in "keras-copy", "v1-copy":
                model = tf.saved_model.load(f"{sys.argv[1]}/{name}")
                (y,) = model.signatures["serving_default"](x=tf.ones([1, 1])).values()
                assert abs(y - 0.8413447) < 1e-6

        serve()
        import tf_gelu
        with tf_gelu.count_kernels() as counts:
            serve()
        assert counts == {"Gelu": 2} or not tf_gelu._runtime.library.module, counts
        """,
        tmp_path,
        CUDA_VISIBLE_DEVICES="",  # on a GPU, one of them would be a BiasGelu
    )


def test_bad_paths_lose_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = ROOT / "tests/fixtures/saved_model"
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/saved_model.pb").write_text("not a graph")
    before = digest(source), digest(tmp_path)
    for arguments, error, message in [
        ((tmp_path / "absent", tmp_path / "new"), FileNotFoundError, "absent is not a SavedModel"),
        ((source / "saved_model.pb", tmp_path / "new"), FileNotFoundError, "a folder with"),
        ((source, tmp_path / "broken"), FileExistsError, "broken' already exists"),
        ((source, ""), FileExistsError, "already exists"),
        ((source, tmp_path / "new/.."), FileExistsError, "already exists"),
        ((source, source), FileExistsError, "already exists"),
        ((source, source / "inner"), ValueError, "lies within"),
        ((tmp_path / "broken", tmp_path / "new"), ValueError, "broken cannot be read"),
    ]:
        with pytest.raises(error, match=message):
            tf_gelu.patch_saved_model(*arguments)
    assert (digest(source), digest(tmp_path)) == before
    assert not (tmp_path / "new").exists()


def test_paths_of_gfile(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source, x = save([tf.nn.gelu], tmp_path / "source"), normal(5)
    assert tf_gelu.patch_saved_model(source, "ram://models/copy") == {"none": 1}
    with pytest.warns(match="have tags already"):
        assert not tf_gelu.patch_saved_model("ram://models/copy", f"file://{tmp_path}/back")
    for path in "ram://models/copy", "back":
        model = tf.saved_model.load(path)
        np.testing.assert_allclose(model.call(x)[0], tf.nn.gelu(x), atol=1e-6)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["back", "source"]
    with pytest.raises(FileExistsError):
        tf_gelu.patch_saved_model(source, "ram://models/copy")
    with pytest.raises(OSError, match="scheme 'absent' not implemented"):
        tf_gelu.patch_saved_model(source, "absent://copy")


def test_the_copy_of_a_read_only_model_is_whole_and_writable(tmp_path):
    source = save([tf.nn.gelu], tmp_path / "source")
    (source / "assets/empty").touch()
    for path in [source, *source.rglob("*")]:
        path.chmod(0o555)
    tf_gelu.patch_saved_model(source, copy := tmp_path / "copy")
    assert {p.relative_to(copy) for p in copy.rglob("*")} == {
        p.relative_to(source) for p in source.rglob("*")
    }
    assert all(path.stat().st_mode & 0o200 for path in [copy, *copy.rglob("*")])


def test_a_failure_leaves_nothing_behind(tmp_path):
    source = save([tf.nn.gelu], tmp_path / "source")
    (source / "assets/dangling").symlink_to("absent")
    with pytest.raises(OSError, match="Cannot write .*dangling"):
        tf_gelu.patch_saved_model(source, tmp_path / "new/deep/copy")
    (source / "saved_model.pb").write_bytes(b"")
    with pytest.raises(ValueError, match="holds no graph"):
        tf_gelu.patch_saved_model(source, tmp_path / "new")
    assert list(tmp_path.iterdir()) == [source]


def during_the_copy(monkeypatch, action):
    """Runs `action` when the first file of a model is about to be copied."""
    monkeypatch.setattr("shutil.copyfileobj", lambda *_: action())


def test_an_interrupted_copy_leaves_the_files_of_others(tmp_path, monkeypatch):
    source, theirs = save([tf.nn.gelu], tmp_path / "source"), tmp_path / "out/b/model"

    def another_process_finishes():
        theirs.parent.mkdir()
        theirs.write_text("theirs")
        raise KeyboardInterrupt

    during_the_copy(monkeypatch, another_process_finishes)
    with pytest.raises(KeyboardInterrupt):
        tf_gelu.patch_saved_model(source, tmp_path / "out/deep/a")
    assert set((tmp_path / "out").rglob("*")) == {theirs.parent, theirs}


def test_a_destination_that_another_process_takes_first_is_left_alone(tmp_path):
    source, destination = save([tf.nn.gelu], tmp_path / "source"), tmp_path / "copy"
    model = folders.read(str(source), str(destination))
    (destination / "theirs").mkdir(parents=True)
    with pytest.raises(FileExistsError):
        folders.write(model, str(source), str(destination))
    assert [path.name for path in destination.iterdir()] == ["theirs"]


def test_the_graph_has_its_name_only_once_it_is_whole(tmp_path, monkeypatch):
    source, copy, written = save([tf.nn.gelu], tmp_path / "source"), tmp_path / "copy", []
    write = tf.io.gfile.GFile.write

    def watched_write(file, data):
        write(file, data)
        written.append((copy / "saved_model.pb").exists())

    monkeypatch.setattr(tf.io.gfile.GFile, "write", watched_write)
    tf_gelu.patch_saved_model(source, copy)
    assert written and not any(written)
    assert (copy / "saved_model.pb").exists()


def test_a_store_in_which_folders_never_exist(tmp_path, monkeypatch):
    source, exists = save([tf.nn.gelu], tmp_path / "source"), tf.io.gfile.exists

    def exists_in_store(path):
        if not path.startswith(("ram://bucket/", str(tmp_path))):  # as az:// does
            raise tf.errors.InvalidArgumentError(None, None, "the path names no container")
        return exists(path) and not (path.startswith("ram") and tf.io.gfile.isdir(path))

    monkeypatch.setattr(tf.io.gfile, "exists", exists_in_store)
    tf_gelu.patch_saved_model(source, "ram://bucket/models/copy")
    assert exists("ram://bucket/models/copy/saved_model.pb")
