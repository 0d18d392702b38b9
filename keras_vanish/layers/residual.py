"""Residual blocks, dense and convolutional."""

from functools import partial
from typing import Any

import keras

from keras_vanish import _checks
from keras_vanish.layers._recipe import Recipe, build_all, call_all, upgraded


class _Residual(keras.Layer):
    """`shortcut(x) + gate * branch(x)`. Subclasses say which linear layer to use."""

    _shared_axes: list[int] | None = None

    def __init__(
        self, recipe: Recipe, depth: int, preactivation: bool, rezero: bool, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self._recipe = recipe
        self.depth = _checks.integer("depth", depth, 2, high=16)
        self.preactivation = _checks.flag("preactivation", preactivation)
        self.rezero = _checks.flag("rezero", rezero)

    def _linear(self, role: str, **kwargs: Any) -> keras.Layer:
        """Make the branch's "first" or a "later" layer, or the "shortcut"."""
        raise NotImplementedError

    def _keeps_shape(self, input_shape: tuple) -> bool:
        raise NotImplementedError

    def build(self, input_shape: tuple) -> None:
        recipe, inherited = self._recipe, {"dtype": self.dtype_policy, "trainable": self.trainable}
        branch, tail = [], []
        for index in range(self.depth):
            name, is_last = f"{self.name}_{index + 1}", index == self.depth - 1
            make = partial(self._linear, "later" if index else "first")
            linear = recipe.linear(make, name, **inherited)
            activate = recipe.activate(name, self._shared_axes, **inherited)
            if self.preactivation:
                branch += [*activate, linear]
            else:
                # The last activation comes after the sum; a norm before it stays on the branch.
                cut = int(recipe.norms_before) if is_last else len(activate)
                branch += [linear, *activate[:cut]]
                tail = activate[cut:]
        self.branch, self.tail = branch, tail
        self.shortcut = []
        if not self._keeps_shape(input_shape):
            options = {"kernel_initializer": recipe.kernel_initializer("linear"), **inherited}
            self.shortcut = [self._linear("shortcut", name=f"{self.name}_shortcut", **options)]
        if self.rezero:
            self.gate = self.add_weight((), "zeros", name="gate")
        build_all(self.shortcut, input_shape)
        build_all(self.tail, build_all(self.branch, input_shape))

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        branch = call_all(self.branch, inputs)
        if self.rezero:
            branch = branch * self.gate
        return call_all(self.tail, call_all(self.shortcut, inputs) + branch)

    def compute_output_shape(self, input_shape: tuple) -> tuple:
        probe = self._linear("first", kernel_initializer="zeros", name="probe")
        return probe.compute_output_shape(input_shape)

    def get_config(self) -> dict[str, Any]:
        own = {"depth": self.depth, "preactivation": self.preactivation, "rezero": self.rezero}
        return {**super().get_config(), **self._recipe.get_config(), **own}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "_Residual":
        return super().from_config(upgraded(config))


@keras.saving.register_keras_serializable("keras_vanish")
class ResidualDense(_Residual):
    """A residual block of Dense layers. The shortcut is projected if the width changes.

    Args:
        units: The output width.
        activation, initializer, normalization, dropout, seed: As for `DenseBlock`.
        depth: The number of Dense layers on the branch.
        preactivation: True activates before each Dense layer and leaves the sum as it is (He et
            al. 2016). False activates after each, the last time after the sum.
        rezero: Multiply the branch by a trainable gate that starts at 0 (arXiv 2003.04887).
    """

    def __init__(
        self,
        units: int,
        activation: Any = "relu",
        initializer: Any = "auto",
        normalization: str | None = "auto",
        dropout: float = 0.0,
        depth: int = 2,
        preactivation: bool = True,
        rezero: bool = False,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        recipe = Recipe(activation, initializer, normalization, dropout, seed)
        super().__init__(recipe, depth, preactivation, rezero, **kwargs)
        self.units = _checks.integer("units", units, 64)
        self.supports_masking = True

    def _linear(self, role: str, **kwargs: Any) -> keras.Layer:
        return keras.layers.Dense(self.units, **kwargs)

    def _keeps_shape(self, input_shape: tuple) -> bool:
        return input_shape[-1] == self.units

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "units": self.units}


@keras.saving.register_keras_serializable("keras_vanish")
class ResidualConv2D(_Residual):
    """A residual block of channels-last convolutions. A 1x1 one projects the shortcut if needed.

    Args:
        filters: The number of output channels.
        kernel_size: The side of each convolution's window.
        strides: The first convolution's stride.
        activation, initializer, normalization, dropout, depth, preactivation, rezero, seed: As
            for `ResidualDense`. Here "layer" normalises each image as a whole.
    """

    def __init__(
        self,
        filters: int,
        kernel_size: int | tuple[int, int] = 3,
        strides: int | tuple[int, int] = 1,
        activation: Any = "relu",
        initializer: Any = "auto",
        normalization: str | None = "auto",
        dropout: float = 0.0,
        depth: int = 2,
        preactivation: bool = True,
        rezero: bool = False,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        recipe = Recipe(activation, initializer, normalization, dropout, seed, for_images=True)
        super().__init__(recipe, depth, preactivation, rezero, **kwargs)
        self.filters = _checks.integer("filters", filters, 16)
        self.kernel_size = _pair("kernel_size", kernel_size, 3)
        self.strides = _pair("strides", strides, 1)
        self.input_spec = keras.InputSpec(ndim=4)
        self._shared_axes = [1, 2]

    def _linear(self, role: str, **kwargs: Any) -> keras.Layer:
        size = 1 if role == "shortcut" else self.kernel_size
        strides = 1 if role == "later" else self.strides
        return keras.layers.Conv2D(self.filters, size, strides, "same", "channels_last", **kwargs)

    def _keeps_shape(self, input_shape: tuple) -> bool:
        return input_shape[-1] == self.filters and self.strides == (1, 1)

    def get_config(self) -> dict[str, Any]:
        own = {"filters": self.filters, "kernel_size": self.kernel_size, "strides": self.strides}
        return {**super().get_config(), **own}


def _pair(name: str, value: Any, example: int) -> tuple[int, ...]:
    sides = value if isinstance(value, list | tuple) and len(value) == 2 else (value, value)
    return tuple(_checks.integer(name, side, example) for side in sides)
