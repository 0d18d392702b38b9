"""A bounded, repeatable sample of data in any form that `fit` takes."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import keras
import numpy as np

from keras_vanish import _checks
from keras_vanish._data import arrays, scan
from keras_vanish._data.arrays import leaves, map_leaves

_MAX_ROWS, _MAX_VALUES = 2**14, 2**24
# A dataset may be slow to read, and a generator does not yield these batches again.
_MAX_BATCHES, _MAX_DATASET_ROWS = 256, 2**13
# Up to this many target values are kept whole. Of more, evenly spaced rows and the extremes.
_MAX_TARGET_VALUES = 2**21
_PARTS = ("x", "y", "sample_weight")


@dataclass(frozen=True)
class Sample:
    """Some rows, and what is known of all the others.

    Attributes:
        data: `(x, y, sample_weight)`, each None or a structure of NumPy arrays. A row with a NaN
            comes first, so that the first batch shows what it does to a model.
        extents: The range of each array of `data`, over every row that was read.
        targets: `y` in the order given, with more rows than `data` where it is small.
        total: The rows in one epoch. None for a dataset of unknown length.
        is_partial: Whether a dataset has batches that were not read.
        is_ordered: Whether `fit` would take the rows in this order.
    """

    data: tuple
    batch_size: int
    extents: tuple
    targets: Any
    total: int | None
    is_partial: bool = False
    is_ordered: bool = False

    @property
    def rows(self) -> int:
        return len(leaves(self.data)[0])

    @property
    def width(self) -> int:
        """The number of input values in one row."""
        return sum(array.size for array in leaves(self.data[0])) // self.rows

    @property
    def non_finite(self) -> dict[str, int]:
        """For "x", "y" or "sample_weight", the first row with a NaN or an infinity."""
        return {
            name: min(rows)
            for name, part in zip(_PARTS, self.extents)
            if (rows := [found.bad_row for found in leaves(part) if found.bad_row is not None])
        }

    def take(self, index: Any) -> tuple:
        return map_leaves(lambda array: array[index], self.data)


def sample(
    model: keras.Model,
    x: Any,
    y: Any = None,
    batch_size: int | None = None,
    sample_weight: Any = None,
    shuffle: bool = True,
    *,
    enough: tuple[int, int] = (_MAX_DATASET_ROWS, _MAX_VALUES),
) -> Sample:
    """Draw rows from all over an array, or the first batches of a dataset.

    Args:
        enough: A dataset is read until it has given this many rows, or this many values.
    """
    if batch_size is not None:
        batch_size = _checks.integer("batch_size", batch_size, 32)
    if not arrays.is_dataset(x):
        return _draw(as_arrays(model, x, y, sample_weight), batch_size or 32, not shuffle)
    for name, value in (("y", y), ("sample_weight", sample_weight)):
        if value is not None:
            raise _checks.refusal(name, "None when `x` is a dataset", value, "Yield it from `x`.")
    data, own_size, read, is_partial = _join_batches(x, *enough)
    drawn = _draw(data, batch_size or own_size, is_ordered=True)
    batches = _length(x) if is_partial else read
    return replace(drawn, total=batches and batches * own_size, is_partial=is_partial)


def as_arrays(model: keras.Model, x: Any, y: Any, sample_weight: Any) -> tuple:
    """Return `(x, y, sample_weight)` as indexable arrays of one length, or refuse them."""
    x, y = arrays.arrays_for(model, x, y)
    data = (x, y, arrays.without_lists(sample_weight, len(leaves(y)) or None))
    for name, part in zip(_PARTS, data):
        if (part is None and name == "x") or not all(
            len(getattr(a, "shape", ())) for a in leaves(part)
        ):
            rule = "arrays or a dataset, as for `fit`" if name == "x" else "arrays, as for `fit`"
            raise _checks.refusal(name, rule, part, "Pass one value for each training row.")
    data = map_leaves(arrays.indexable, data)
    lengths = sorted({array.shape[0] for array in leaves(data)})
    if len(lengths) != 1 or not lengths[0]:
        rule = "arrays with the same number of rows as `y` and `sample_weight`, at least one"
        raise _checks.refusal("x", rule, lengths, "Check the first axis of every array.")
    return data


def _width(structure: Any) -> int:
    return sum(math.prod(array.shape[1:]) for array in leaves(structure)) or 1


def _draw(data: tuple, batch_size: int, is_ordered: bool) -> Sample:
    total, extents = leaves(data)[0].shape[0], map_leaves(scan.extent, data)
    batch_size = min(batch_size, total)
    rows = min(total, max(batch_size, min(_MAX_ROWS, _MAX_VALUES // _width(data))))
    index = np.random.default_rng(0).choice(total, rows, replace=False)
    index = np.sort(index) if is_ordered else index
    bad = sorted({found.bad_row for found in leaves(extents)} - {None})
    index = np.concatenate([np.array(bad, index.dtype), index[~np.isin(index, bad)]])[:rows]
    drawn = map_leaves(lambda array: arrays.read(array, index), data)
    return Sample(
        drawn, batch_size, extents, _targets(data[1], extents[1]), total, False, is_ordered
    )


def _targets(y: Any, extents: Any) -> Any:
    if y is None:
        return None
    total = leaves(y)[0].shape[0]
    index: Any = slice(None)
    if (stride := math.ceil(total * _width(y) / _MAX_TARGET_VALUES)) > 1:
        extremes = {row for e in leaves(extents) for row in (e.low_row, e.high_row)} - {None}
        index = np.union1d(np.arange(0, total, stride), np.array(list(extremes), int))
    return map_leaves(lambda array: arrays.read(array, index), y)


def _length(dataset: Any) -> int | None:
    with suppress(TypeError, NotImplementedError):
        return dataset.num_batches if isinstance(dataset, keras.utils.PyDataset) else len(dataset)
    return None


def _batches(dataset: Any) -> Iterator:
    if not isinstance(dataset, keras.utils.PyDataset):
        return islice(dataset, _MAX_BATCHES)
    # `fit` shuffles the order of such batches too.
    count = dataset.num_batches or _MAX_BATCHES
    order = np.random.default_rng(0).choice(count, min(count, _MAX_BATCHES), replace=False)
    return (dataset[int(position)] for position in order)


def _join_batches(
    dataset: Iterable, max_rows: int, max_values: int
) -> tuple[tuple, int, int, bool]:
    """Return the rows, the batch size, how many batches were read, and whether more are left."""
    batches, rows, values, is_full = [], 0, 0, False
    for batch in _batches(dataset):
        parts = keras.utils.unpack_x_y_sample_weight(batch)
        if not all(len(getattr(leaf, "shape", ())) for leaf in leaves(parts)):
            raise _checks.refusal("x", "a dataset of batches", dataset, "Call `.batch(32)` on it.")
        batches.append(map_leaves(lambda a: arrays.read(arrays.indexable(a), slice(None)), parts))
        rows += len(leaves(batches[-1])[0])
        values += sum(array.size for array in leaves(batches[-1]))
        is_full = rows >= max_rows or values >= max_values or len(batches) == _MAX_BATCHES
        if is_full:
            break
    if not batches:
        raise _checks.refusal("x", "a dataset that yields a batch", dataset, "Pass a fresh one.")
    # Batches padded to different lengths cannot be joined, so the commonest shape is used.
    shapes = [tuple(array.shape[1:] for array in leaves(batch)) for batch in batches]
    common = Counter(shapes).most_common(1)[0][0]
    alike = [batch for batch, shape in zip(batches, shapes) if shape == common]
    joined = map_leaves(lambda *parts: np.concatenate(parts), *alike)
    size = max(len(leaves(batch)[0]) for batch in alike)
    return joined, size, len(batches), is_full and _length(dataset) != len(batches)
