"""Counter-based Gaussian noise, written so that XLA fuses it into one vectorised loop.

The bits are Threefry-2x32-20 (Salmon et al. 2011) and the transform is Box and Muller's (1958).
The backends' own samplers keep the rounds in a loop or call a scalar cosine, and take three to
four times as long. `xp` is a NumPy-like module: only a handful of its functions are used.
"""

import math
from typing import Any

import numpy as np

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_ROW = 256
_PARITY = np.uint32(0x1BD11BDA)
# Taylor series of sin(x) / x in x^2. On [-pi/2, pi/2] its error is below float32's.
_SINE = tuple((-1) ** k / math.factorial(2 * k + 1) for k in range(7))


def threefry(xp: Any, key: tuple[Any, Any], counter: tuple[Any, Any]) -> tuple[Any, Any]:
    """Encrypt a pair of uint32 counters with a pair of uint32 key words."""
    keys = (*key, key[0] ^ key[1] ^ _PARITY)
    x0, x1 = counter[0] + keys[0], counter[1] + keys[1]
    for index in range(20):
        bits = _ROTATIONS[index % 8]
        x0 = x0 + x1
        x1 = (xp.left_shift(x1, np.uint32(bits)) | xp.right_shift(x1, np.uint32(32 - bits))) ^ x0
        if index % 4 == 3:
            block = index // 4 + 1
            x0 = x0 + keys[block % 3]
            x1 = x1 + (keys[(block + 1) % 3] + np.uint32(block))
    return x0, x1


def box_muller(xp: Any, radius_bits: Any, angle_bits: Any) -> Any:
    """Map two uint32 words to one standard normal float32. The tails reach 6.66 deviations."""

    def uniform(bits: Any) -> Any:
        # Signed integers convert to floats in one instruction.
        whole = xp.astype(xp.astype(xp.right_shift(bits, np.uint32(1)), "int32"), "float32")
        return (whole + 0.5) * 2.0**-31

    angle = (uniform(angle_bits) - 0.5) * math.pi
    square, series = angle * angle, _SINE[-1]
    for coefficient in _SINE[-2::-1]:
        series = series * square + coefficient
    return xp.sqrt(-2.0 * xp.log(uniform(radius_bits))) * series * angle


def shape_for(size: int) -> tuple[int, int]:
    """Return the shape in which at least `size` values are drawn."""
    # XLA deals the first axis out to its threads. If that is also the last axis and the shares
    # are uneven, it stops vectorising and takes eight times as long.
    return math.ceil(size / _ROW), _ROW


def standard_normal(xp: Any, key: Any, step: Any, size: int) -> Any:
    """Return the start of the stream for `step`, in `shape_for(size)`. `key` is two uint32s."""
    rows, columns = (xp.astype(xp.arange(side), "uint32") for side in shape_for(size))
    indices = rows[:, None] * np.uint32(_ROW) + columns
    return box_muller(xp, *threefry(xp, (key[0], key[1]), (indices, step)))
