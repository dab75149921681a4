"""A training step in JAX: one jitted function with optax and donated buffers."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import optax

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_enable_x64", True)
# Every result is waited for, so handing calls to another thread would only add latency.
jax.config.update("jax_cpu_enable_async_dispatch", False)
jax.config.update("jax_compilation_cache_dir", str(Path.home() / ".cache/hotgrad-benchmarks"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def _channels_last(function):
    """XLA is fastest on NHWC, and removes the transposes between one layer and the next."""
    return staticmethod(
        lambda x, *args, **options: function(x.transpose(0, 2, 3, 1), *args, **options).transpose(
            0, 3, 1, 2
        )
    )


class Ops:
    """JAX's functions under hotgrad's names."""

    bias_add = jnp.add
    relu = jax.nn.relu
    reshape = jnp.reshape
    sigmoid = jax.nn.sigmoid
    split = jnp.split
    swapaxes = jnp.swapaxes
    tanh = jnp.tanh
    zeros = functools.partial(jnp.zeros, dtype=jnp.float32)

    @staticmethod
    def attention(q, k, v, causal):
        q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
        return jax.nn.dot_product_attention(q, k, v, is_causal=causal).swapaxes(1, 2)

    @_channels_last
    def conv2d(x, weight, bias, padding):
        layouts = "NHWC", "OIHW", "NHWC"
        padding = [(padding, padding)] * 2
        return jax.lax.conv_general_dilated(x, weight, (1, 1), padding, None, None, layouts) + bias

    @_channels_last
    def max_pool2d(x, size):
        batch, height, width, channels = x.shape
        return x.reshape(batch, height // size, size, width // size, size, channels).max((2, 4))

    @staticmethod
    def embedding(ids, weight):
        return weight[ids]

    @staticmethod
    def fold(cell, state, sequence):
        return jax.lax.scan(lambda state, x: (cell(state, x), None), state, sequence)[0]

    @staticmethod
    def gelu(x, approximate):
        return jax.nn.gelu(x, approximate == "tanh")

    @staticmethod
    def layer_norm(x, weight, bias):
        return jax.nn.standardize(x, epsilon=1e-5) * weight + bias

    @staticmethod
    def softmax_cross_entropy(logits, labels):
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def training_step(model):
    weights = {name: jnp.array(values) for name, values in model.initial_weights()}
    optimizer = getattr(optax, model.optimizer.lower())(model.learning_rate)
    state = optimizer.init(weights)
    inputs, labels = map(jnp.array, model.data())

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def update(weights, state, inputs, labels):
        loss, gradients = jax.value_and_grad(model.loss, argnums=1)(Ops, weights, inputs, labels)
        changes, state = optimizer.update(gradients, state)
        return optax.apply_updates(weights, changes), state, loss

    def step():
        nonlocal weights, state
        weights, state, loss = update(weights, state, inputs, labels)
        return float(loss)

    return step
