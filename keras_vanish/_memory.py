"""Refuse a network that could never be trained on this machine, before building it."""

from keras_vanish import _checks

# A weight, its starting value, its gradient and Adam's two moments, in float32.
_BYTES_PER_WEIGHT = 20
# One stored float32 activation for each unit and each of a batch's 32 samples.
_BYTES_PER_UNIT = 4 * 32


def check_size(depth: int, width: object, weights: int, units: int) -> None:
    import psutil

    needed = weights * _BYTES_PER_WEIGHT + units * _BYTES_PER_UNIT
    available = psutil.virtual_memory().total
    if needed > available:
        raise _checks.refusal(
            "depth",
            f"small enough to train in this machine's {available / 1e9:,.0f} GB of memory",
            depth,
            f"With width={width}, its {weights:,} weights would need about "
            f"{needed / 1e9:,.0f} GB. Lower `depth` or `width`.",
        )
