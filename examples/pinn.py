"""Solves u'' = -pi^2 sin(pi x) with u(-1) = u(1) = 0, by training a network to obey the equation.

Each step differentiates the network three times: twice in x, and once in its weights.
"""

import math
from collections.abc import Callable

import tensorflow as tf

import tf_gelu


class Solver:
    def __init__(self, activation: Callable[[tf.Tensor], tf.Tensor]) -> None:
        tf.keras.utils.set_random_seed(0)
        hidden = [tf.keras.layers.Dense(32, activation) for _ in range(3)]
        self.network = tf.keras.Sequential(
            [tf.keras.Input((1,)), *hidden, tf.keras.layers.Dense(1)]
        )
        self.optimizer = tf.keras.optimizers.Adam(5e-3)
        self.x = tf.linspace([-1.0], [1.0], 2048)

    def u(self, x: tf.Tensor) -> tf.Tensor:
        return (1 - x * x) * self.network(x)  # meets the boundary conditions by construction

    def step(self) -> tf.Tensor:
        x, weights = self.x, self.network.trainable_variables
        with tf.GradientTape() as training:
            with tf.GradientTape() as second:
                second.watch(x)
                with tf.GradientTape() as first:
                    first.watch(x)
                    u = self.u(x)
                du = first.gradient(u, x)
            residual = second.gradient(du, x) + math.pi**2 * tf.sin(math.pi * x)
            loss = tf.reduce_mean(residual**2)
        self.optimizer.apply_gradients(zip(training.gradient(loss, weights), weights, strict=True))
        return loss


def main() -> float:
    solver = Solver(tf_gelu.gelu)
    step = tf.function(solver.step)
    for _ in range(1000):
        step()
    error = float(tf.reduce_max(tf.abs(solver.u(solver.x) - tf.sin(math.pi * solver.x))))
    print(f"largest distance from the solution sin(pi x): {error:.1e}")
    return error


if __name__ == "__main__":
    main()
