"""Forward and backward passes over stacked layers, for the backends that compile a scan.

Only each layer's input is kept. With `recompute`, only every sqrt(depth)-th input is kept, and
the backward pass runs each chunk of layers again.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from keras import ops


@dataclass(frozen=True)
class LayerScan:
    """`step(x, *weights)` is one layer; `scan` and `vjp` follow JAX's signatures."""

    step: Callable
    scan: Callable
    vjp: Callable
    recompute: bool

    def forward(self, x: Any, weights: tuple) -> tuple[Any, Any]:
        """Return the output, and what `backward` needs."""
        if not self.recompute:
            return self.scan(lambda x, row: (self.step(x, *row), x), x, weights)
        plain = replace(self, recompute=False)
        chunks, rest = _split(weights)
        x, starts = self.scan(lambda x, chunk: (plain.forward(x, chunk)[0], x), x, chunks)
        return plain.forward(x, rest)[0], (starts, x)

    def outputs(self, x: Any, weights: tuple) -> Any:
        """Return every layer's output, stacked."""
        last, inputs = self.forward(x, weights)
        return ops.concatenate([inputs[1:], last[None]])

    def backward(self, saved: Any, weights: tuple, upstream: Any) -> tuple[Any, tuple]:
        """Return the gradients of the input and of the weights."""
        if not self.recompute:
            return self.scan(self._layer_backward, upstream, (saved, *weights), reverse=True)
        (starts, last_start), (chunks, rest) = saved, _split(weights)
        upstream, rest_grads = self._chunk_backward(upstream, (last_start, *rest))
        upstream, grads = self.scan(self._chunk_backward, upstream, (starts, *chunks), reverse=True)
        return upstream, tuple(
            ops.concatenate([ops.reshape(grad, (-1, *tail.shape[1:])), tail])
            for grad, tail in zip(grads, rest_grads)
        )

    def _layer_backward(self, upstream: Any, row: tuple) -> tuple[Any, tuple]:
        downstream, *grads = self.vjp(self.step, *row)[1](upstream)
        return downstream, tuple(grads)

    def _chunk_backward(self, upstream: Any, row: tuple) -> tuple[Any, tuple]:
        plain, (x, *chunk) = replace(self, recompute=False), row
        return plain.backward(plain.forward(x, tuple(chunk))[1], tuple(chunk), upstream)


def _split(weights: tuple) -> tuple[tuple, tuple]:
    """Cut at least two layers into equal chunks and a remainder that is not empty."""
    depth = weights[0].shape[0]
    size = math.isqrt(depth)
    count = (depth - 1) // size
    chunks = tuple(ops.reshape(w[: count * size], (count, size, *w.shape[1:])) for w in weights)
    return chunks, tuple(w[count * size :] for w in weights)
