"""Running statistics of each column, in which a sentinel such as -999999 does no damage.

A column's lowest and highest values are held apart from the moments of the inner values, which lie
between them. Whether an extreme is a sentinel can then be decided anew after every batch, so it
does not matter when the sentinel comes or how often it returns. Every rule compares a column with
itself, and so is free of its unit and origin.
"""

from typing import Any, NamedTuple

import numpy as np
from keras import ops

# Stands in for infinity, which tools that watch a model's variables would take for a fault.
LARGEST = float(np.finfo("float32").max)
# An extreme is a sentinel if its gap to the next value is this many times the range of the others.
# A nearer one in a thousand rows no more than doubles or triples the deviation.
_SENTINEL_MIN_GAP = 10.0
# The more rows hold an extreme, the likelier it is real, as a cap or a bright pixel is. So its gap
# must also be this many ranges times its share: 500 for one row in a hundred.
_SENTINEL_GAP_BY_SHARE = 50_000.0
# A more common extreme is the column's ordinary value, as zero is in a sparse column.
_SENTINEL_MAX_SHARE = 0.35
# A sentinel is clipped this many deviations beyond the other values, so it still differs from them.
# At three or four, one row of sentinels can wreck a regression under SGD.
_SENTINEL_MARGIN = 1.0
# A sparse column mostly holds one value, so its deviation is far below the size of its others. Its
# busiest batch is scaled to at most this mean square. At 25, SGD diverges when a feature starts
# late, and at 4, Adam learns it slowly.
_BUSIEST_MEAN_SQUARE = 9.0
# A smaller batch, such as the last of an epoch, says too little about how busy a column can be.
_BUSIEST_MIN_ROWS = 8
# The more columns, the more rare values are noise. With this many, each is scaled to this mean
# square. Without that, rarely lit pixels add a tenth to the errors on MNIST.
_WIDE_COLUMNS, _WIDE_MEAN_SQUARE = 800, 4.0


class Summary(NamedTuple):
    """Each field has one number for each column. Shares are of all the rows so far."""

    lowest: Any = 0.0
    lowest_share: Any = 0.0
    highest: Any = 0.0
    highest_share: Any = 0.0
    inner_min: Any = LARGEST
    inner_max: Any = -LARGEST
    inner_share: Any = 0.0
    # The mean less `inner_min`. Far from zero, small steps of the mean itself would round away.
    inner_offset: Any = 0.0
    inner_variance: Any = 0.0
    # The value at which the column began.
    first: Any = 0.0
    share_unlike_first: Any = 0.0
    # The largest such share within one batch.
    peak_unlike_first: Any = 0.0


def has_moved(summary: Summary, rows: Any) -> Any:
    """Say which columns have left their range in most of these rows, or begun to vary.

    A few stray rows are no reason to change the inputs of weights that are trained already. The
    range is the inner one, because a sentinel would hide any move within the whole.
    """
    is_outside = ops.logical_or(rows < summary.inner_min, rows > summary.inner_max)
    is_unknown = ops.logical_and(rows != summary.lowest, rows != summary.highest)
    is_new = ops.logical_and(ops.isfinite(rows), ops.logical_and(is_outside, is_unknown))
    share = ops.mean(ops.cast(is_new, rows.dtype), 0)
    return share > ops.where(summary.lowest == summary.highest, 0.0, 0.5)


def merged(old: Summary, rows: Any, share: Any) -> Summary:
    """Return the summary of the earlier rows and these, which make up `share` of them all."""
    is_finite, size, kept = ops.isfinite(rows), ops.cast(ops.shape(rows)[0], rows.dtype), 1 - share
    row_weights = ops.cast(is_finite, rows.dtype) * (share / size)
    # The old extremes compete with the new rows, and become inner values if they lose.
    values = ops.concatenate(
        [ops.where(is_finite, rows, ops.zeros_like(rows)), ops.stack([old.lowest, old.highest])]
    )
    extreme_weights = kept * ops.stack([old.lowest_share, old.highest_share])
    weights = ops.concatenate([row_weights, extreme_weights])

    lowest, highest = _range(values, weights > 0)
    is_above_lowest = values > lowest
    is_inner = ops.logical_and(is_above_lowest, values < highest)
    inner_weights = weights * ops.cast(is_inner, weights.dtype)
    inner_min, inner_max = _range(values, inner_weights > 0)
    inner_min = ops.minimum(inner_min, old.inner_min)

    old_share = kept * old.inner_share
    old_offset = ops.where(old_share > 0, old.inner_offset + (old.inner_min - inner_min), 0)
    offsets = ops.maximum(ops.minimum(values, inner_max), inner_min) - inner_min
    inner_share, inner_offset, inner_variance = _pooled(
        offsets, inner_weights, old_share, old_offset, old.inner_variance
    )
    lowest_share = _total(weights, values == lowest)
    highest_share = _total(weights, ops.logical_and(is_above_lowest, values == highest))
    # The very first row may be one of a sparse column's rare ones.
    first = ops.where(highest_share > share / 2, highest, values[0])
    first = ops.where(lowest_share > share / 2, lowest, first)
    first = ops.where(old.lowest_share > 0, old.first, first)
    unlike_first = _total(row_weights, rows != first)
    peak = unlike_first / share * size / ops.maximum(size, _BUSIEST_MIN_ROWS)
    return Summary(
        lowest=lowest,
        lowest_share=lowest_share,
        highest=highest,
        highest_share=highest_share,
        inner_min=inner_min,
        inner_max=ops.maximum(inner_max, old.inner_max),
        inner_share=inner_share,
        inner_offset=inner_offset,
        inner_variance=inner_variance,
        first=first,
        share_unlike_first=kept * old.share_unlike_first + unlike_first,
        peak_unlike_first=ops.maximum(old.peak_unlike_first, peak),
    )


def statistics(summary: Summary) -> tuple[Any, Any, Any]:
    """Return the mean and the variance to scale by, and the lower and upper bound to clip to."""
    # In each of these, the first row is for the lowest value and the second for the highest.
    extremes = ops.stack([summary.lowest, summary.highest])
    shares = ops.stack([summary.lowest_share, summary.highest_share])
    inner_range = ops.stack([summary.inner_min, summary.inner_max])
    edges = ops.where(summary.inner_share > 0, inner_range, summary.lowest)
    of_all = _ratio(shares, ops.sum(shares, 0) + summary.inner_share)
    least_gaps = ops.maximum(_SENTINEL_MIN_GAP, _SENTINEL_GAP_BY_SHARE * of_all)
    stands_apart = _stands_apart(extremes, edges, least_gaps)
    is_sentinel = ops.logical_and(of_all < _SENTINEL_MAX_SHARE, stands_apart)

    shares = ops.where(is_sentinel, 0, shares)
    offsets = ops.where(shares > 0, extremes - edges[0], 0)
    total, offset, variance = _pooled(
        offsets, shares, summary.inner_share, summary.inner_offset, summary.inner_variance
    )
    mean = ops.where(total > 0, edges[0] + offset, 0)
    variance = ops.minimum(_ratio(variance, _density(summary, total)), LARGEST)
    outward = ops.convert_to_tensor([[-1], [1]], mean.dtype)
    bounds = edges + outward * _SENTINEL_MARGIN * ops.sqrt(variance)
    return mean, variance, ops.where(is_sentinel, bounds, outward * LARGEST)


def _stands_apart(extremes: Any, edges: Any, least_gaps: Any) -> Any:
    """Say which extremes lie far beyond the `edges` of the inner values."""
    gaps, inner_span = ops.abs(extremes - edges), edges[1] - edges[0]

    def exceeds(span: Any) -> Any:
        return ops.logical_and(span > 0, gaps > least_gaps * span)

    # The range of the others takes in the opposite extreme, unless that stands apart too.
    return exceeds(inner_span + ops.flip(ops.where(exceeds(inner_span), 0, gaps), 0))


def _density(summary: Summary, total: Any) -> Any:
    """Return the number by which to divide the variance: 1, or less for a sparse column."""
    # A sparse column rests at an extreme, and one that starts late at its first value.
    away = summary.inner_share + ops.minimum(summary.lowest_share, summary.highest_share)
    active = _ratio(ops.minimum(away, summary.share_unlike_first), total)
    for_width = min(1.0, total.shape[0] / _WIDE_COLUMNS) / _WIDE_MEAN_SQUARE
    least = ops.maximum(summary.peak_unlike_first / _BUSIEST_MEAN_SQUARE, for_width)
    return ops.minimum(active / least, 1)


def _pooled(values: Any, weights: Any, share: Any, mean: Any, variance: Any) -> tuple:
    """Return the share, mean and variance of weighted values together with one more group."""
    total = ops.sum(weights, 0) + share
    new_mean = _ratio(ops.sum(weights * values, 0) + share * mean, total)
    # The weight comes first, so that a square that overflows is not multiplied by zero.
    deviations, shift = values - new_mean, mean - new_mean
    squares = ops.sum(weights * deviations * deviations, 0) + share * shift * shift
    return total, new_mean, ops.minimum(_ratio(squares + share * variance, total), LARGEST)


# These two avoid `where`, which on a whole batch is several times as slow on TensorFlow.


def _range(values: Any, is_counted: Any) -> tuple[Any, Any]:
    ceiling = (2 * ops.cast(is_counted, values.dtype) - 1) * LARGEST
    return ops.min(ops.maximum(values, -ceiling), 0), ops.max(ops.minimum(values, ceiling), 0)


def _total(weights: Any, is_counted: Any) -> Any:
    return ops.sum(weights * ops.cast(is_counted, weights.dtype), 0)


def _ratio(numerator: Any, denominator: Any) -> Any:
    """A denominator is zero only where its numerator is."""
    return numerator / ops.where(denominator > 0, denominator, 1)
