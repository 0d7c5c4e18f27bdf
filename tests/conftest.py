import hypothesis
import pytest
import tensorflow as tf

from verify import reference

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60)
hypothesis.settings.load_profile("quick")

GPUS = tf.config.list_physical_devices("GPU")
for gpu in GPUS:
    tf.config.experimental.set_memory_growth(gpu, True)  # tests start further processes


@pytest.fixture(params=["CPU", "GPU"] if GPUS else ["CPU"])
def device(request):
    with tf.device(request.param):
        yield request.param


@pytest.fixture(params=reference.FORMS)
def form(request):
    return request.param


@pytest.fixture(params=reference.TYPES)
def dtype(request):
    return request.param


@pytest.fixture(params=["eager", "graph"])
def mode(request):
    """Wraps a function so that it runs eagerly or traced."""
    return tf.function if request.param == "graph" else lambda function: function
