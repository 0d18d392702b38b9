"""Which weights to prune: the smallest, counted exactly."""

import numpy as np


def cubic_schedule(sparsity: float, progress: float) -> float:
    """Zhu and Gupta's schedule (arXiv 1710.01878): fast at first, gentle at the end."""
    return sparsity * (1 - (1 - min(max(progress, 0.0), 1.0)) ** 3)


def keep_largest(
    blocks: list[np.ndarray], now: float, final: float, scope: str
) -> list[np.ndarray]:
    """Return a keep-mask for each block. A block has one row for each layer in it."""
    if scope == "layer":
        return [_keep_by_row(np.abs(block), now, final) for block in blocks]
    joined = np.concatenate([np.abs(block).ravel() for block in blocks])
    ends = np.cumsum([block.size for block in blocks])
    # A layer that lost every weight would cut the network in two.
    for block, part in zip(blocks, np.split(joined, ends[:-1])):
        rows = part.reshape(block.shape)
        largest = (np.arange(len(rows)), rows.argmax(axis=1))
        rows[largest] = np.where(rows[largest] > 0, np.inf, 0)
    masks = np.split(_keep_by_row(joined[None], now, final)[0], ends[:-1])
    return [mask.reshape(block.shape) for mask, block in zip(masks, blocks)]


def _keep_by_row(magnitudes: np.ndarray, now: float, final: float) -> np.ndarray:
    keep = np.ones(magnitudes.shape, bool)
    for row, kept in zip(magnitudes, keep):
        zeros = int(np.count_nonzero(row == 0))
        # Zeros left by an earlier fit stay pruned.
        count = min(max(round(now * row.size), zeros), round(final * row.size), row.size - 1)
        # A kernel that starts at zero must first learn which of its weights matter.
        if count and zeros < row.size:
            limit = _nth_smallest(row, count) if count > zeros else 0
            np.logical_not(row <= limit, out=kept)
            if spare := row.size - np.count_nonzero(kept) - count:
                kept[np.flatnonzero(row == limit)[-spare:]] = True
    return keep


def _nth_smallest(values: np.ndarray, n: int) -> float:
    """Return it exactly. A sample brackets it first, which is several times faster."""
    if values.size > 50_000:
        sample = np.sort(values[np.random.default_rng(0).integers(values.size, size=10_000)])
        at = n * len(sample) // values.size
        low, high = sample[max(at - 200, 0)], sample[min(at + 200, len(sample) - 1)]
        above = values > low
        below, inside = values.size - np.count_nonzero(above), values[above & (values <= high)]
        if below < n <= below + inside.size:
            return np.partition(inside, n - below - 1)[n - below - 1]
    # `np.partition` is many times slower than a sort where most values are equal, as zeros are.
    return np.sort(values)[n - 1]
