"""What every op has in common: it runs as its kernel when eager, and as tagged stock ops in graphs.

The graph pass in cc/graph turns a tag back into the kernel.
"""

import abc
import functools
import inspect
from collections.abc import Callable, Sequence

import tensorflow as tf
from tensorflow import Tensor

from tf_gelu import _library, _tag, _tf_internals
from tf_gelu._barrier import barrier
from tf_gelu._forms import FORMS, Form, widen
from tf_gelu._products import follows_product
from tf_gelu._recompute import recompute
from tf_gelu._runtime import EagerRoute, eager_route
from tf_gelu._shapes import broadcast_like
from tf_gelu._xla_forms import XlaForm

Tensors = Sequence[Tensor]
Formula = Form | XlaForm


class Op(abc.ABC):
    """A subclass is named after its op in cc/ops/schemas.cc, and takes the same operands."""

    num_operands: int
    num_results = 1
    x_index = 0  # which operand GELU is applied to

    def __init__(self) -> None:
        self.name = type(self).__name__
        self.is_gradient = self.x_index > 0

    @staticmethod
    @abc.abstractmethod
    def stock(f: Formula, *operands: Tensor) -> Tensors:
        """The results, in stock ops."""

    @staticmethod
    @abc.abstractmethod
    def gradient(form: str, *operands_then_upstream: Tensor) -> Tensors:
        """One gradient per operand, given one upstream gradient per result."""

    def vectorized(self, form: str, operands: Tensors, batched: Sequence[bool]) -> Tensors:
        """The op on a whole batch. The `batched` operands have the batch as their first axis."""
        return self(form, *broadcast_to_batch(operands, batched))

    def __call__(self, form: str, *operands: Tensor, name: str | None = None) -> Tensors:
        context = _tf_internals.context()
        route = eager_route(context.device_name) if context.executing_eagerly() else None
        if route is EagerRoute.KERNEL:
            results = self._kernel(*operands, form)
            return results if self.num_results > 1 else (results,)
        if _tf_internals.shap_is_tracing():  # SHAP has rules for stock ops, and none for ours
            return self._plain_results(form, operands)

        # A tape sees one op with our gradient, and none of the stock ops that stand for it.
        with tf.name_scope(name or self.name), _tf_internals.stop_recording():
            if route is EagerRoute.STOCK_OPS:
                results = self._plain_results(form, operands)
            elif route is EagerRoute.REMOTE:
                results = _as_function(self, form, operands[0].dtype)(*operands)
            else:
                results = self.tagged(form, *operands)
        y = None if route else results[0]  # the tape must not keep an eager result alive
        _tf_internals.record_operation(
            self.name, results, operands, lambda *up: self.backward(form, operands, y, up)
        )
        return results

    def backward(
        self,
        form: str,
        operands: Tensors,
        y: Tensor | None,
        upstream: Sequence[Tensor | tf.IndexedSlices],
    ) -> list[Tensor]:
        """The gradient of a call whose first result, if it was traced, is `y`."""
        upstream = list(map(broadcast_like, upstream, self._shaped_like_results(operands)))
        if (
            y is not None
            and not self.is_gradient
            and _tf_internals.CAN_REWIRE
            and _tf_internals.tracing_for_xla()
        ):
            x, *others = operands
            with tf.name_scope(f"{self.name}Grad"):
                x = recompute(x, y, upstream[0], lambda x: self(form, x, *others)[0])
            operands = [x, *others]
        return list(self.gradient(form, *operands, *upstream))

    def tagged(self, form: str, *operands: Tensor) -> Tensors:
        formula = self._xla_results if _tf_internals.tracing_for_xla() else self._plain_results
        return _tag.write(_tag.Tag(self.name, form), formula(form, operands), operands)

    def _shaped_like_results(self, operands: Tensors) -> Tensors:
        """A gradient op has one result for each operand after the upstream gradient."""
        return operands[1:] if self.is_gradient else operands[:1]

    def _xla_results(self, form: str, operands: Tensors) -> Tensors:
        results = _xla_function(self, form, operands[0].dtype)(*operands)
        for result, operand in zip(results, self._shaped_like_results(operands), strict=True):
            result.set_shape(operand.shape)
        return list(results)

    def _plain_results(self, form: str, operands: Tensors) -> Tensors:
        """16-bit types are computed in float32, unless that would be slower than stock GELU."""
        dtype = operands[0].dtype
        x = operands[self.x_index]
        as_stock = follows_product(x) if tf.is_symbolic_tensor(x) else "GPU" in x.device
        results = self.stock(FORMS[form], *(operands if as_stock else map(widen, operands)))
        return [tf.cast(result, dtype) for result in results]

    @functools.cached_property
    def _kernel(self) -> Callable[..., Tensors]:
        """The wrapper that TensorFlow generated, without the decorators that slow it down."""
        return inspect.unwrap(getattr(_library.module, self.name))


@functools.cache
def _as_function(op: Op, form: str, dtype: tf.DType) -> Callable[..., Tensors]:
    """A function runs in the process of its device, which uses the kernel if it has it."""
    return tf.function(
        lambda *operands: op.tagged(form, *operands),
        input_signature=[tf.TensorSpec(None, dtype)] * op.num_operands,
        autograph=False,
    )


@functools.cache
def _xla_function(op: Op, form: str, dtype: tf.DType) -> Callable[..., Tensors]:
    """The formulas are long, so they are traced once for all layers and shapes."""

    def formula(*operands: Tensor) -> Tensors:
        results = op.stock(XlaForm(FORMS[form], dtype), *map(widen, operands))
        results = [tf.cast(result, dtype) for result in results]
        # For a bias's gradient, which is summed in float32, XLA would store a second, wide copy.
        return list(map(barrier, results)) if op.is_gradient and dtype.size == 2 else results

    signature = [tf.TensorSpec(None, dtype)] * op.num_operands
    return tf.function(formula, input_signature=signature, autograph=False)


def broadcast_to_batch(operands: Tensors, batched: Sequence[bool]) -> Tensors:
    """Repeats the operands that lack the batch axis along it. One of them must have it."""
    shape = tf.shape(operands[batched.index(True)])
    return [
        x if has else tf.broadcast_to(x, shape) for x, has in zip(operands, batched, strict=True)
    ]
