"""What the backends share in taking gradient norms that stay right at 1e-30 and 1e30.

The squares of such numbers leave float32's range. On a CPU, small tensors are summed in float64,
and large ones in float32, and again at another scale if that was unsafe. An accelerator has slow
float64 or none, so there every tensor is divided by its largest entry first.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops

LARGE = 32_768


def is_safe(sums: Any) -> Any:
    """Say which float32 sums of squares lost nothing to underflow or overflow."""
    return (sums > 1e-24) & (sums < 1e36)


def safe_scales(sums: Any) -> Any:
    """Return, for each float32 sum of squares, a power of two that brings its terms in range."""
    scales = ops.where(sums < 1, 2.0**80, 2.0**-80)
    return ops.cast(ops.where(is_safe(sums), 1.0, scales), "float32")


def rescaled_norms(grads: list, groups: list[np.ndarray], count: int, dtype: str) -> Any:
    """Return the norm of each group, without using a type wider than `dtype`."""

    def divisors(peaks: Any) -> Any:
        # On a GPU a maximum may pass over NaN. Dividing keeps it, where `divide_no_nan` would not.
        return ops.where(peaks > 0, peaks, ops.ones_like(peaks))

    def row_norms(block: Any, rows: int) -> Any:
        matrix = ops.reshape(ops.cast(block, dtype), (rows, -1))
        peaks = divisors(ops.max(ops.abs(matrix), 1, keepdims=True, initial=0))
        return peaks[:, 0] * ops.sqrt(ops.sum(ops.square(matrix / peaks), 1))

    parts, order = sum_by_block(grads, groups, ops.stack, row_norms, 2**20)
    norms = ops.concatenate(parts)
    peaks = divisors(ops.segment_max(norms, order, count))
    squares = ops.square(norms / ops.take(peaks, order))
    return peaks * ops.sqrt(ops.segment_sum(squares, order, count))


def sum_by_block(
    grads: list, groups: list[np.ndarray], stack: Callable, sums_of_squares: Callable, limit: int
) -> tuple[list, np.ndarray]:
    """Return vectors of sums of squares, and the group of each of their entries.

    Every operation takes time to compile and to launch, so small gradients of one shape are
    stacked, up to `limit` entries, and go through `sums_of_squares(block, rows)` together.
    """
    blocks, alike = [], defaultdict(list)
    for grad, ids in zip(grads, groups):
        shape = tuple(grad.shape)
        if len(ids) > 1 or None in shape or math.prod(shape) > LARGE:
            blocks.append([(grad, ids)])
        else:
            alike[shape, grad.dtype].append((grad, ids))
    for (shape, _), members in alike.items():
        count = max(limit // max(math.prod(shape), 1), 1)
        blocks += [members[start : start + count] for start in range(0, len(members), count)]
    sums, order = [], []
    for members in blocks:
        tensors, ids = zip(*members)
        order.append(np.concatenate(ids))
        sums.append(sums_of_squares(stack(tensors) if tensors[1:] else tensors[0], len(order[-1])))
    return sums, np.concatenate(order)
