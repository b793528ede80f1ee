"""The three models in JAX, with many step sizes under jit(scan(vmap)). Each is checked against ours first."""

import math
import os
from collections.abc import Callable
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # it shares the GPU with PyTorch

import jax
import jax.numpy as jnp
import torch

from bench.engine.supervised import mean_loss
from bench.engine.task import Task
from benchmarks.setting import Setting

STEPS, HEADS = 100, 4
Weights = list[Any]  # in the order of our model's parameters, laid out as JAX prefers


def gelu(x: Any) -> Any:
    return jax.nn.gelu(x, approximate=False)


def mlp(weights: Weights, x: Any) -> Any:
    x = x.reshape(len(x), -1)
    for weight, bias in zip(weights[:-2:2], weights[1:-2:2], strict=True):
        x = gelu(x @ weight + bias)
    return x @ weights[-2] + weights[-1]


def cnn(weights: Weights, x: Any) -> Any:
    x = x.transpose(0, 2, 3, 1)
    for kernel, bias in (weights[0:2], weights[2:4]):
        x = gelu(
            jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")) + bias
        )
        batch, height, width, channels = x.shape
        x = x.reshape(batch, height // 2, 2, width // 2, 2, channels).mean((2, 4))
    return mlp(weights[4:], x.transpose(0, 3, 1, 2))


def gpt(weights: Weights, tokens: Any) -> Any:
    embedding, positions, *blocks, gain, shift, head = weights
    x = embedding.T[tokens] + positions.T
    for start in range(0, len(blocks), 12):
        g1, s1, qkv, qkv_bias, out, out_bias, g2, s2, *feed_forward = blocks[start : start + 12]
        parts = (_norm(x, g1, s1) @ qkv + qkv_bias).reshape(*tokens.shape, 3, HEADS, -1)
        attended = jax.nn.dot_product_attention(*(parts[:, :, index] for index in range(3)), is_causal=True)
        x = x + attended.reshape(x.shape) @ out + out_bias
        x = x + mlp(feed_forward, _norm(x, g2, s2).reshape(-1, x.shape[-1])).reshape(x.shape)
    return _norm(x, gain, shift) @ head


def _norm(x: Any, gain: Any, shift: Any) -> Any:
    return jax.nn.standardize(x, epsilon=1e-5) * gain + shift


def jax_timer(setting: Setting, task: Task, name: str, members: int) -> tuple[Callable[[], float], float]:
    """A function that trains and gives the seconds for each step of each run, and the seconds to compile."""
    model: Callable[[Weights, Any], Any] = {"MLP": mlp, "CNN": cnn, "GPT": gpt}[name]
    arrays = [p.detach().cpu().numpy() for p in task.model.parameters()]
    weights = [jnp.asarray(a.transpose(2, 3, 1, 0) if a.ndim == 4 else a.T) for a in arrays]
    data = [jnp.asarray(tensor.cpu().numpy()) for tensor in task.problem.train]

    def loss(weights: Weights, inputs: Any, targets: Any) -> Any:
        return -jnp.take_along_axis(jax.nn.log_softmax(model(weights, inputs)), targets[..., None], -1).mean()

    def update(weights: Weights, squares: Weights, lr: Any, inputs: Any, targets: Any) -> tuple[Weights, Weights]:
        grads = jax.grad(loss)(weights, inputs, targets)
        squares = [square + grad * grad for square, grad in zip(squares, grads, strict=True)]
        return [w - lr * g / (jnp.sqrt(s) + 1e-8) for w, g, s in zip(weights, grads, squares, strict=True)], squares

    def train(state: Any, data: Any, rates: Any, indices: Any) -> Any:
        def step(state: Any, rows: Any) -> tuple[Any, None]:
            return jax.vmap(update, (0, 0, 0, None, None))(
                state[0], state[1], rates, data[0][rows], data[1][rows]
            ), None

        return jax.lax.scan(step, state, indices)[0]

    with torch.no_grad():
        ours = float(mean_loss(task.model, (task.problem.train[0][:8], task.problem.train[1][:8])))
    if not math.isclose(ours, theirs := float(jax.jit(loss)(weights, data[0][:8], data[1][:8])), rel_tol=2e-4):
        raise AssertionError(f"The JAX {name} is another model than ours: its loss is {theirs}, not {ours}.")
    stacked = [jnp.broadcast_to(weight, (members, *weight.shape)) for weight in weights]
    indices = jax.random.randint(jax.random.key(0), (STEPS, task.batches.size), 0, len(data[0]))
    arguments = (stacked, [jnp.zeros_like(w) for w in stacked]), data, 0.01 * 2 ** (-jnp.arange(members) / 8), indices
    began = setting.now()
    program = jax.jit(train).lower(*arguments).compile()
    compiling = setting.now() - began
    jax.block_until_ready(program(*arguments))
    return lambda: setting.seconds(lambda: jax.block_until_ready(program(*arguments))) / (STEPS * members), compiling
