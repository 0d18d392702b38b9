"""A bounded, repeatable sample of data in any form that `fit` takes."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_vanish import _checks

_MAX_ROWS, _MAX_VALUES, _MAX_BATCHES = 4096, 2**23, 128
# Scanning for NaN is so cheap that it can cover far more than the sample.
_MAX_SCANNED_VALUES = 2**24


@dataclass(frozen=True)
class Sample:
    """`data` is `(x, y, sample_weight)`, each None or a structure of NumPy arrays."""

    data: tuple
    batch_size: int
    non_finite: tuple[str, ...]

    @property
    def rows(self) -> int:
        return len(leaves(self.data)[0])

    @property
    def width(self) -> int:
        """The number of input values in one row."""
        return sum(array.size for array in leaves(self.data[0])) // self.rows

    def take(self, index: Any) -> tuple:
        return map_leaves(lambda array: array[index], self.data)

    def batches(self) -> Iterator[tuple]:
        """Yield full batches for ever, reshuffled after each pass."""
        random, order = np.random.default_rng(0), np.arange(self.rows)
        while True:
            for start in range(0, self.rows - self.batch_size + 1, self.batch_size):
                yield self.take(order[start : start + self.batch_size])
            order = random.permutation(self.rows)


def leaves(structure: Any) -> list:
    return [leaf for leaf in tree.flatten(structure) if leaf is not None]


def map_leaves(function: Any, *structures: Any) -> Any:
    return tree.map_structure(lambda *a: None if a[0] is None else function(*a), *structures)


def to_numpy(structure: Any) -> Any:
    def convert(tensor: Any) -> np.ndarray:
        is_narrow = keras.backend.standardize_dtype(tensor.dtype) in ("bfloat16", "float16")
        return ops.convert_to_numpy(ops.cast(tensor, "float32") if is_narrow else tensor)

    return map_leaves(convert, structure)


def to_tensors(structure: Any) -> Any:
    def convert(array: np.ndarray) -> Any:
        return ops.convert_to_tensor(array, "string" if array.dtype.kind in "OSU" else None)

    return map_leaves(convert, structure)


def is_dataset(x: Any) -> bool:
    if isinstance(x, keras.utils.PyDataset):
        return True
    is_array = hasattr(x, "shape") or isinstance(x, list | tuple | dict | str | bytes | range)
    return isinstance(x, Iterable) and not is_array


def without_lists(data: Any, expected: int | None) -> Any:
    """Turn Python lists of samples into arrays, but keep a list of `expected` inputs a list."""
    if isinstance(data, dict):
        return {key: without_lists(value, 1) for key, value in data.items()}
    if isinstance(data, list | tuple | range):
        holds_arrays = all(
            len(getattr(item, "shape", ())) or isinstance(item, dict) for item in data
        )
        if expected is None:
            is_structure = holds_arrays and len(data) <= 16
        else:
            is_structure = len(data) == expected and (expected > 1 or holds_arrays)
        if is_structure and len(data) and not isinstance(data, range):
            return type(data)(without_lists(item, 1) for item in data)
        return np.asarray(data)
    return data


def fixed_batch_size(model: keras.Model) -> int | None:
    return next((tensor.shape[0] for tensor in getattr(model, "inputs", None) or []), None)


def arrays_for(model: keras.Model, x: Any, y: Any) -> tuple[Any, Any]:
    """Apply `without_lists` to a model's inputs and targets."""
    inputs, outputs = getattr(model, "inputs", None), getattr(model, "outputs", None)
    return without_lists(x, len(inputs or ()) or None), without_lists(y, len(outputs or ()) or None)


def sample(model: keras.Model, x: Any, y: Any = None, batch_size: int | None = None) -> Sample:
    """Draw rows from all over an array, or the first batches of a dataset."""
    if batch_size is not None:
        batch_size = _checks.integer("batch_size", batch_size, 32)
    if is_dataset(x):
        if y is not None:
            raise _checks.refusal("y", "None when `x` is a dataset", y, "Yield (x, y) from `x`.")
        data, own_size = _join_batches(x)
        batch_size = batch_size or own_size
    else:
        data = (*arrays_for(model, x, y), None)
    arrays = leaves(data)
    if x is None or not all(len(getattr(array, "shape", ())) for array in arrays):
        raise _checks.refusal("x", "arrays or a dataset, as for `fit`", x, "Pass training data.")
    lengths = sorted({array.shape[0] for array in arrays})
    if len(lengths) != 1 or not lengths[0]:
        rule = "arrays with the same number of rows as `y`, at least one"
        raise _checks.refusal("x", rule, lengths, "Check the first axis of every array.")
    total, width = lengths[0], sum(math.prod(array.shape[1:]) for array in arrays) or 1
    batch_size = min(batch_size or 32, total)
    rows = min(total, max(batch_size, min(_MAX_ROWS, _MAX_VALUES // width)))
    index = np.random.default_rng(0).choice(total, rows, replace=False)
    # Rows with NaN go first, so that the first batch shows what they do to the model.
    stride = math.ceil(total * width / _MAX_SCANNED_VALUES)
    bad = [
        stride * _non_finite_rows(_rows(array, slice(None, None, stride)))[:1] for array in arrays
    ]
    first = np.unique(np.concatenate(bad))
    index = np.concatenate([first, index[~np.isin(index, first)]])[:rows]
    drawn = map_leaves(lambda array: _rows(array, index), data)
    non_finite = tuple(
        name
        for name, part in zip(("x", "y", "sample_weight"), drawn)
        if any(len(_non_finite_rows(array)) for array in leaves(part))
    )
    return Sample(drawn, batch_size, non_finite)


def _non_finite_rows(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind != "f":
        return np.zeros(0, "int64")
    return np.flatnonzero(~np.isfinite(array).reshape(len(array), -1).all(axis=1))


def _rows(array: Any, index: Any) -> np.ndarray:
    """Read some rows as NumPy, in the dtype that `fit` would use."""
    if hasattr(array, "iloc"):
        found = array.iloc[index]
        found = found.to_numpy("float64", na_value=np.nan) if found.isna().any(axis=None) else found
    elif hasattr(array, "tocsr"):
        found = array.tocsr()[index].toarray()
    elif ops.is_tensor(array) and not isinstance(index, slice):
        found = ops.convert_to_numpy(ops.take(array, index, axis=0))
    elif isinstance(array, np.ndarray) or isinstance(index, slice):
        found = array[index]
    else:
        # HDF5 and other lazy arrays need increasing indices, and some tensors take none.
        found = np.stack([np.asarray(array[int(row)]) for row in index])
    found = ops.convert_to_numpy(found) if ops.is_tensor(found) else np.asarray(found)
    if found.dtype.kind == "O" and not isinstance(found.flat[0], str | bytes):
        found = found.astype("float64")
    if found.dtype.kind == "f":
        with np.errstate(over="ignore"):
            return found.astype(keras.config.floatx(), copy=False)
    return found


def _join_batches(dataset: Any) -> tuple[tuple, int]:
    if isinstance(dataset, keras.utils.PyDataset):
        count = dataset.num_batches or _MAX_BATCHES
        order = np.random.default_rng(0).choice(count, min(count, _MAX_BATCHES), replace=False)
        source: Iterable = (dataset[int(position)] for position in np.sort(order))
    else:
        source = islice(dataset, _MAX_BATCHES)
    batches, rows, values = [], 0, 0
    for batch in source:
        parts = keras.utils.unpack_x_y_sample_weight(batch)
        if not all(len(getattr(leaf, "shape", ())) for leaf in leaves(parts)):
            raise _checks.refusal("x", "a dataset of batches", dataset, "Call `.batch(32)` on it.")
        batches.append(map_leaves(lambda array: _rows(array, slice(None)), parts))
        rows += len(leaves(batches[-1])[0])
        values += sum(array.size for array in leaves(batches[-1]))
        if rows >= _MAX_ROWS or values >= _MAX_VALUES:
            break
    if not batches:
        raise _checks.refusal("x", "a dataset that yields a batch", dataset, "Pass a fresh one.")
    # Batches padded to different lengths cannot be joined, so the commonest shape is used.
    shapes = [tuple(array.shape[1:] for array in leaves(batch)) for batch in batches]
    common = Counter(shapes).most_common(1)[0][0]
    alike = [batch for batch, shape in zip(batches, shapes) if shape == common]
    return map_leaves(lambda *parts: np.concatenate(parts), *alike), len(leaves(alike[0])[0])
