"""The stock layers around each Dense or convolutional layer, for blocks and builders alike."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import keras
from keras import layers

from keras_vanish import _activations, _checks, _seeds
from keras_vanish.initializers import by_activation

# Keras's 0.99 needs hundreds of steps to forget its starting statistics, and until then
# `predict` is wrong. This needs about twenty.
MOMENTUM = 0.8
# These are not zero at zero. Without a norm, their offsets drown the signal within a few layers.
_OFF_CENTRE = (
    "exponential", "hard_sigmoid", "log_sigmoid", "sigmoid", "softmax", "softplus", "squareplus",
)  # fmt: skip


class Recipe:
    """Checks the options that blocks and builders share, and makes layers from them."""

    def __init__(
        self,
        activation: Any,
        initializer: Any,
        normalization: Any,
        dropout: float,
        seed: int | None,
        for_images: bool = False,
    ) -> None:
        self.activation = _activations.check(activation)
        self.initializer = by_activation.check(initializer)
        options = ("auto", "layer", "before", "after", None)
        self.normalization = _checks.choice("normalization", normalization, options)
        self.dropout = _checks.number("dropout", dropout, 0.2, below=1)
        self.seed = _checks.seed(seed)
        self.seeds = _seeds.stream(by_activation.own_seed(self.initializer, self.seed))
        self._is_selu = _activations.name_of(self.activation) == "selu"
        self._for_images = for_images
        # SELU normalises by itself. BatchNormalization is no default: one small batch spoils it.
        default = None if self._is_selu else "layer"
        self.norm_kind = default if normalization == "auto" else normalization

    def drop_needless_norm(self) -> None:
        """For a few layers on standardised inputs, where a norm would only hide their size."""
        is_default = self.initializer == self.normalization == "auto"
        if is_default and _activations.name_of(self.activation) not in _OFF_CENTRE:
            self.norm_kind = None

    @property
    def norms_before(self) -> bool:
        return self.norm_kind in ("before", "layer")

    def get_config(self) -> dict[str, Any]:
        initializer = self.initializer
        return {
            "activation": _activations.serialize(self.activation),
            "initializer": "auto"
            if initializer == "auto"
            else keras.initializers.serialize(initializer),
            "normalization": self.norm_kind,
            "dropout": self.dropout,
            "seed": self.seed,
        }

    def for_block(self) -> dict[str, Any]:
        """Return the same options, with a new seed, for a block inside a model."""
        options = {name: getattr(self, name) for name in ("activation", "initializer", "dropout")}
        return {**options, "normalization": self.norm_kind, "seed": next(self.seeds)}

    def kernel_initializer(self, activation: Any = None) -> Any:
        return by_activation.fresh(
            self.initializer, activation or self.activation, next(self.seeds)
        )

    def norm(self, name: str, **kwargs: Any) -> keras.Layer:
        if self.norm_kind != "layer":
            return layers.BatchNormalization(momentum=MOMENTUM, name=name, **kwargs)
        if self._for_images:
            return layers.GroupNormalization(groups=1, name=name, **kwargs)
        return layers.LayerNormalization(name=name, **kwargs)

    def dropouts(self, name: str, **kwargs: Any) -> list[keras.Layer]:
        # The seed is drawn either way, so that dropout does not change the initial weights.
        seed, kind = next(self.seeds), layers.AlphaDropout if self._is_selu else layers.Dropout
        return [kind(self.dropout, seed=seed, name=name, **kwargs)] if self.dropout else []

    def activate(
        self, name: str, shared_axes: list | None = None, **kwargs: Any
    ) -> list[keras.Layer]:
        """Return the activation, with the norm on the chosen side, then dropout."""
        stack = [
            _activations.make_layer(self.activation, shared_axes, name=f"{name}_act", **kwargs)
        ]
        if self.norm_kind:
            stack.insert(self.norm_kind == "after", self.norm(f"{name}_norm", **kwargs))
        return stack + self.dropouts(f"{name}_dropout", **kwargs)

    def linear(self, make: Callable, name: str, **kwargs: Any) -> keras.Layer:
        """Return a layer that `activate` follows. A bias before BatchNormalization does nothing."""
        use_bias = self.norm_kind != "before"
        return make(
            use_bias=use_bias, kernel_initializer=self.kernel_initializer(), name=name, **kwargs
        )


def upgraded(config: dict[str, Any]) -> dict[str, Any]:
    """Read a block's config of format 1, in which "auto" meant BatchNormalization."""
    if config.get("normalization") != "auto":
        return config
    is_selu = _activations.name_of(_activations.check(deepcopy(config["activation"]))) == "selu"
    return {**config, "normalization": None if is_selu else "before"}


def build_all(stack: list[keras.Layer], shape: tuple) -> tuple:
    for layer in stack:
        layer.build(shape)
        shape = layer.compute_output_shape(shape)
    return shape


def call_all(stack: list[keras.Layer], x: Any) -> Any:
    for layer in stack:
        x = layer(x)
    return x
