"""Refuse a network that could never fit in memory, before building it."""

import contextlib
from pathlib import Path

from keras_vanish import _checks

# Measured peaks: while training with Adam, and while a stack's kernels are drawn or loaded.
TRAINING_BYTES, HOLDING_BYTES = 40, 16
# One stored float32 activation for each unit and each of a batch's 32 samples.
_BYTES_PER_UNIT = 4 * 32
_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def check_size(
    sizes: dict[str, object], weights: int, units: int = 0, bytes_per_weight: int = TRAINING_BYTES
) -> None:
    """`sizes` are the arguments that set the size, the likeliest culprit first."""
    needed, limit = weights * bytes_per_weight + units * _BYTES_PER_UNIT, memory_limit()
    if needed > limit:
        (name, value), *others = sizes.items()
        setting = ", ".join(f"{key}={other}" for key, other in others)
        raise _checks.refusal(
            name,
            f"small enough for the {limit / 1e9:,.1f} GB of memory that this process may use",
            value,
            f"With {setting}, its {weights:,} weights and their activations would need about "
            f"{needed / 1e9:,.1f} GB. Lower one of these.",
        )


def memory_limit() -> int:
    """Return the machine's memory, or the container's limit. psutil sees only the first."""
    import psutil

    folders = {Path()}
    with contextlib.suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            group = Path(line.split(":", 2)[-1].lstrip("/"))
            folders |= {group, *group.parents}
    limits = [psutil.virtual_memory().total]
    for folder in folders:
        # The two versions of control groups. A missing file or the word "max" means no limit.
        for path in (folder / "memory.max", "memory" / folder / "memory.limit_in_bytes"):
            with contextlib.suppress(OSError, ValueError):
                limits.append(int((_CGROUPS / path).read_text()))
    return min(limits)
