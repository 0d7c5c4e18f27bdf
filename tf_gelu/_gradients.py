"""The gradient of each op, in terms of the ops again, which gives derivatives of any order."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow import Tensor

from tf_gelu import _private
from tf_gelu._dispatch import GRADIENTS, backward, read_tag, run
from tf_gelu._formulas import FORMS
from tf_gelu._stock import sum_rows, widen

Gradient = Callable[..., Sequence[Tensor]]


def _gradient_of(op: str) -> Callable[[Gradient], Gradient]:
    @tf.RegisterGradient(op)
    def _(node: tf.Operation, *upstream: Tensor) -> list[Tensor]:
        return backward(op, tf.compat.as_str(node.get_attr("approximate")), node.inputs, upstream)

    return lambda gradient: GRADIENTS.setdefault(op, gradient)


@_gradient_of("Gelu")
def _gelu(form: str, x: Tensor, up: Tensor) -> Sequence[Tensor]:
    return run("GeluGrad", form, up, x)


@_gradient_of("GeluGrad")
def _gelu_grad(form: str, g: Tensor, x: Tensor, up: Tensor) -> Sequence[Tensor]:
    return run("GeluGradGrad", form, up, g, x)


@_gradient_of("GeluGradGrad")
def _gelu_grad_grad(
    form: str, h: Tensor, g: Tensor, x: Tensor, up_g: Tensor, up_x: Tensor
) -> Sequence[Tensor]:
    """Of h f'(x) and h g f''(x). From the third derivative on, stock ops take over."""
    dh, dx = run("GeluGradGrad", form, up_g, h, x)
    _, curved = run("GeluGradGrad", form, up_x, tf.ones_like(x), x)
    third = tf.cast(FORMS[form].higher(widen(x), 3), x.dtype)
    return dh + g * curved, h * curved, dx + up_x * (h * (g * third))


@_gradient_of("Geglu")
def _geglu(form: str, x: Tensor, v: Tensor, up: Tensor) -> Sequence[Tensor]:
    return run("GegluGrad", form, up, x, v)


@_gradient_of("GegluGrad")
def _geglu_grad(
    form: str, g: Tensor, x: Tensor, v: Tensor, up_x: Tensor, up_v: Tensor
) -> Sequence[Tensor]:
    """Of g v f'(x) and g f(x)."""
    dtype = x.dtype
    g, x, v, up_x, up_v = map(widen, (g, x, v, up_x, up_v))  # g * v can overflow float16
    sloped, curved = run("GeluGradGrad", form, up_x, g * v, x)
    dx, dg = run("GegluGrad", form, up_v, x, g)
    return [tf.cast(gradient, dtype) for gradient in (dg + v * sloped, dx + curved, g * sloped)]


@_gradient_of("BiasGelu")
def _bias_gelu(form: str, x: Tensor, b: Tensor, up: Tensor) -> Sequence[Tensor]:
    return run("BiasGeluGrad", form, up, x, b)


@_gradient_of("BiasGeluGrad")
def _bias_gelu_grad(
    form: str, g: Tensor, x: Tensor, b: Tensor, up_x: Tensor, up_b: Tensor
) -> Sequence[Tensor]:
    dg, dx = run("GeluGradGrad", form, widen(up_x) + widen(up_b), widen(g), widen(x) + widen(b))
    return [tf.cast(gradient, x.dtype) for gradient in (dg, dx, sum_rows(dx))]


def _with_tags(identity_gradient: _private.Handler) -> _private.Handler:
    """Gives a tag the gradient of its op.

    A gradient name on the node would be saved with it, and a process without tf_gelu could then
    not train the model. This way it differentiates the stock ops.
    """

    def gradient(node: tf.Operation, *upstream: Tensor) -> Any:
        if not (tag := read_tag(node)):
            return identity_gradient(node, *upstream)
        op, form, results = tag
        return [None] * results + backward(op, form, node.inputs[results:], upstream[:results])

    return gradient


_private.wrap_gradient("IdentityN", _with_tags)
