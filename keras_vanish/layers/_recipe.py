"""The stock layers around each Dense or convolutional layer, for blocks and builders alike."""

from collections.abc import Callable
from typing import Any

import keras
from keras import layers

from keras_vanish import _activations, _checks, _seeds
from keras_vanish.initializers import by_activation

# Keras's 0.99 needs hundreds of steps to forget its starting statistics, and until then
# `predict` is wrong. This needs about twenty.
MOMENTUM = 0.8


class Recipe:
    """Checks the options that blocks and builders share, and makes layers from them."""

    def __init__(
        self,
        activation: Any,
        initializer: Any,
        normalization: Any,
        dropout: float,
        seed: int | None,
    ) -> None:
        self.activation = _activations.check(activation)
        self.initializer = by_activation.check(initializer)
        options = ("auto", "before", "after", None)
        self.normalization = _checks.choice("normalization", normalization, options)
        self.dropout = _checks.number("dropout", dropout, 0.2, below=1)
        self.seed = _checks.seed(seed)
        self.seeds = _seeds.stream(by_activation.own_seed(self.initializer, self.seed))
        self._is_selu = _activations.name_of(self.activation) == "selu"
        # SELU normalises by itself.
        default = None if self._is_selu else "before"
        self.norm_position = default if normalization == "auto" else normalization

    def get_config(self) -> dict[str, Any]:
        initializer = self.initializer
        return {
            "activation": _activations.serialize(self.activation),
            "initializer": "auto"
            if initializer == "auto"
            else keras.initializers.serialize(initializer),
            "normalization": self.normalization,
            "dropout": self.dropout,
            "seed": self.seed,
        }

    def for_block(self) -> dict[str, Any]:
        """Return the same options, with a new seed, for a block inside a model."""
        names = ("activation", "initializer", "normalization", "dropout")
        return {**{name: getattr(self, name) for name in names}, "seed": next(self.seeds)}

    def kernel_initializer(self, activation: Any = None) -> Any:
        return by_activation.fresh(
            self.initializer, activation or self.activation, next(self.seeds)
        )

    def norm(self, name: str, **kwargs: Any) -> keras.Layer:
        return layers.BatchNormalization(momentum=MOMENTUM, name=name, **kwargs)

    def dropouts(self, name: str, **kwargs: Any) -> list[keras.Layer]:
        # The seed is drawn either way, so that dropout does not change the initial weights.
        seed, kind = next(self.seeds), layers.AlphaDropout if self._is_selu else layers.Dropout
        return [kind(self.dropout, seed=seed, name=name, **kwargs)] if self.dropout else []

    def activate(
        self, name: str, shared_axes: list | None = None, **kwargs: Any
    ) -> list[keras.Layer]:
        """Return the activation, with BatchNormalization on the chosen side, then dropout."""
        stack = [
            _activations.make_layer(self.activation, shared_axes, name=f"{name}_act", **kwargs)
        ]
        if self.norm_position:
            stack.insert(self.norm_position == "after", self.norm(f"{name}_norm", **kwargs))
        return stack + self.dropouts(f"{name}_dropout", **kwargs)

    def linear(self, make: Callable, name: str, **kwargs: Any) -> keras.Layer:
        """Return a layer that `activate` follows. A bias before BatchNormalization does nothing."""
        use_bias = self.norm_position != "before"
        return make(
            use_bias=use_bias, kernel_initializer=self.kernel_initializer(), name=name, **kwargs
        )


def build_all(stack: list[keras.Layer], shape: tuple) -> tuple:
    for layer in stack:
        layer.build(shape)
        shape = layer.compute_output_shape(shape)
    return shape


def call_all(stack: list[keras.Layer], x: Any) -> Any:
    for layer in stack:
        x = layer(x)
    return x
