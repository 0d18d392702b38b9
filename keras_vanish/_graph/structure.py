"""A model's layers as its user thinks of them: flat, in order, and with unique names."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import keras
import numpy as np

from keras_vanish import _backend
from keras_vanish._backend import keras_internals, norm_blocks
from keras_vanish._graph import families


@dataclass(frozen=True)
class Part:
    """A layer, the weights counted as its own, and its name in tables."""

    name: str
    layer: keras.Layer
    weights: list[keras.Variable]
    is_leaf: bool

    @property
    def family(self) -> families.Family:
        return families.of(self.layer)

    @property
    def row_names(self) -> list[str]:
        """One name, or one for each layer inside a stack."""
        return self.family.row_names(self.layer, self.name)

    @property
    def is_frozen(self) -> bool:
        return bool(self.weights) and not any(weight.trainable for weight in self.weights)


def parts(model: keras.Model) -> list[Part]:
    """Open nested models and custom blocks, but keep an LSTM or an attention layer whole."""
    found = list(_walk(model, (), set()))
    uses = Counter(layer.name for _, layer, _ in found)
    taken: Counter[str] = Counter()
    result = []
    for path, layer, is_leaf in found:
        name = "/".join((*path[1:], layer.name)) if uses[layer.name] > 1 else layer.name
        taken[name] += 1
        name += f"#{taken[name]}" if taken[name] > 1 else ""
        weights = layer.weights if is_leaf else keras_internals.own_weights(layer)
        result.append(Part(name, layer, weights, is_leaf))
    return result


def _walk(layer: keras.Layer, path: tuple, seen: set[int]) -> Iterator[tuple]:
    if id(layer) in seen or isinstance(layer, keras.layers.InputLayer):
        return
    seen.add(id(layer))
    inside = keras_internals.sublayers(layer)
    is_leaf = not isinstance(layer, keras.Model) and (
        not inside
        or families.of(layer).name in ("stack", "recurrent")
        or keras_internals.is_stock(type(layer))
    )
    if is_leaf or keras_internals.own_weights(layer):
        yield path, layer, is_leaf
    if not is_leaf:
        for child in layer.layers if isinstance(layer, keras.Model) else inside:
            yield from _walk(child, (*path, layer.name), seen)


def kernels(part: Part) -> list[keras.Variable]:
    """Return the weights that mix units: not biases, gains or embedding tables."""
    return part.family.kernels(part.weights)


def applied_value(part: Part, variable: keras.Variable) -> np.ndarray:
    """Return a view of the weight that the layer computes with: a stack stores only changes."""
    return _backend.host_view(part.family.applied(part.layer, variable))


def _sums_of_squares(value: np.ndarray, rows: int) -> np.ndarray:
    if value.size > norm_blocks.LARGE and value.dtype == "float32":
        lines = value.reshape(rows, -1, 1, value.shape[-1])
        with np.errstate(all="ignore"):
            quick = (lines @ lines.swapaxes(2, 3)).sum((1, 2, 3), "float64")
        if norm_blocks.is_safe(quick).all():
            return quick
    block = value.reshape(rows, -1)
    return np.einsum("ij,ij->i", block, block, dtype="float64")


class LayerTable:
    """One row for each layer with trainable weights. A shared weight counts for its first layer.

    Attributes:
        names: The name of each row.
        rows: For each variable's `id`, its row, or its rows if it is stacked.
        sizes: The number of trainable weights in each row.
        update_scales: What a variable's gradient is divided by to give the applied weight's.
    """

    def __init__(self, model: keras.Model) -> None:
        self.names: list[str] = []
        self.rows: dict[int, np.ndarray] = {}
        self.members: list[tuple[Part, keras.Variable]] = []
        scales: list[float] = []
        # What the optimizer gets for float8's scales is their new value, and no gradient.
        trainable = {id(w) for w in model.trainable_weights if not w.overwrite_with_gradient}
        for part in parts(model):
            own = [w for w in part.weights if id(w) in trainable and id(w) not in self.rows]
            if own:
                rows = len(self.names) + np.arange(len(part.row_names), dtype="int32")
                self.names += part.row_names
                self.rows.update({id(variable): rows for variable in own})
                self.members += [(part, variable) for variable in own]
                scales += [part.family.gradient_scale(part.layer)] * len(rows)
        self.update_scales = np.array(scales)
        self.sizes = np.zeros(len(self.names), "int64")
        for _, variable in self.members:
            rows = self.rows[id(variable)]
            self.sizes[rows] += math.prod(variable.shape) // len(rows)

    def norms(self, values: list[np.ndarray], only_kernels: bool = False) -> np.ndarray:
        """Return each row's L2 norm, given one array for each of `members`."""
        squares = np.zeros(len(self.names))
        for (part, variable), value in zip(self.members, values):
            if not only_kernels or part.family.kernels([variable]):
                rows = self.rows[id(variable)]
                squares[rows] += _sums_of_squares(value, len(rows))
        return np.sqrt(squares)

    def weight_norms(self, only_kernels: bool = False) -> np.ndarray:
        return self.norms([applied_value(*member) for member in self.members], only_kernels)

    def has_kernel(self) -> np.ndarray:
        result = np.zeros(len(self.names), bool)
        for part, variable in self.members:
            result[self.rows[id(variable)]] |= bool(part.family.kernels([variable]))
        return result
