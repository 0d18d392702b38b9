"""What the backends share in taking gradient norms that stay right at 1e-30 and 1e30.

Squares of such numbers need float64, which is slow on large tensors. So a large tensor is summed
in float32 first, and again in float64 only if the sum is not safely inside float32's range.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

LARGE = 32_768


def is_safe(sums: Any) -> Any:
    """Say which float32 sums of squares lost nothing to underflow or overflow."""
    return (sums > 1e-24) & (sums < 1e36)


def sum_by_block(
    grads: list, groups: list[np.ndarray], stack: Callable, sums_of_squares: Callable
) -> tuple[list, np.ndarray]:
    """Return vectors of sums of squares, and the group of each of their entries.

    Every operation takes time to compile and to launch, so small gradients of one shape are
    stacked and go through `sums_of_squares(block, rows)` together.
    """
    alike = defaultdict(list)
    for position, (grad, ids) in enumerate(zip(grads, groups)):
        shape = tuple(grad.shape)
        is_small = len(ids) == 1 and None not in shape and math.prod(shape) < LARGE
        alike[(shape, grad.dtype) if is_small else position].append((grad, ids))
    sums, order = [], []
    for members in alike.values():
        tensors, ids = zip(*members)
        order.append(np.concatenate(ids))
        sums.append(sums_of_squares(stack(tensors) if tensors[1:] else tensors[0], len(order[-1])))
    return sums, np.concatenate(order)
