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
from tf_gelu._forms import FORMS, Form, widen
from tf_gelu._products import follows_product
from tf_gelu._runtime import EagerRoute, eager_route, gpu_lacks_kernels
from tf_gelu._xla_forms import XlaForm, xla_form

Tensors = Sequence[Tensor]
Formula = Form | XlaForm


class Op(abc.ABC):
    """A subclass is named after its op in cc/ops/schemas.cc, and takes the same operands."""

    num_operands: int
    num_results = 1
    x_index = 0  # which operand GELU is applied to

    def __init__(self) -> None:
        self.name = type(self).__name__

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
            return self._stock_results(form, operands, for_xla=False)

        # A tape sees one op with our gradient, and none of the stock ops that stand for it.
        with tf.name_scope(name or self.name), _tf_internals.stop_recording():
            if route is EagerRoute.STOCK_OPS:
                results = self._stock_results(form, operands, for_xla=False)
            elif route is EagerRoute.REMOTE:
                results = _as_function(self, form, operands[0].dtype)(*operands)
            else:
                results = self.tagged(form, *operands)
        _tf_internals.record_operation(
            self.name, results, operands, lambda *upstream: self.backward(form, operands, upstream)
        )
        return results

    def backward(
        self, form: str, operands: Tensors, upstream: Sequence[Tensor | tf.IndexedSlices]
    ) -> list[Tensor]:
        return list(self.gradient(form, *operands, *map(tf.convert_to_tensor, upstream)))

    def tagged(self, form: str, *operands: Tensor) -> Tensors:
        for_xla = _tf_internals.xla_may_compile()
        results = self._stock_results(form, operands, for_xla)
        return _tag.write(_tag.Tag(self.name, form), results, operands, for_xla)

    def _stock_results(self, form: str, operands: Tensors, for_xla: bool) -> Tensors:
        """16-bit types are computed in float32, unless that would be slower than stock GELU."""
        dtype = operands[0].dtype
        if for_xla:
            f = xla_form(FORMS[form], dtype)
            return [f.narrow(result, dtype) for result in self.stock(f, *map(widen, operands))]
        if gpu_lacks_kernels():
            results = self.stock(FORMS[form].lean(), *operands)
        elif follows_product(operands[self.x_index]):
            results = self.stock(FORMS[form], *operands)
        else:
            results = self.stock(FORMS[form], *map(widen, operands))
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


def broadcast_to_batch(operands: Tensors, batched: Sequence[bool]) -> Tensors:
    """Repeats the operands that lack the batch axis along it. One of them must have it."""
    shape = tf.shape(operands[batched.index(True)])
    return [
        x if has else tf.broadcast_to(x, shape) for x, has in zip(operands, batched, strict=True)
    ]
