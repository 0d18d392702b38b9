"""Dense, a norm and Activation as one layer."""

from functools import partial
from typing import Any

import keras

from keras_vanish import _checks
from keras_vanish.layers._recipe import Recipe, build_all, call_all, upgraded


def dense_layers(recipe: Recipe, units: int, name: str, **kwargs: Any) -> list[keras.Layer]:
    """Return the block's stock layers, which `mlp` uses as they are."""
    dense = recipe.linear(partial(keras.layers.Dense, units), name, **kwargs)
    return [dense, *recipe.activate(name, **kwargs)]


@keras.saving.register_keras_serializable("keras_vanish")
class DenseBlock(keras.Layer):
    """A Dense layer, a norm, an activation and optional dropout.

    Args:
        units: The output width.
        activation: A name (also "prelu"), function or activation layer.
        initializer: The kernel's. "auto" is `kv.initializers.for_activation(activation)`.
        normalization: "layer" for LayerNormalization before the activation, "before" or "after"
            for BatchNormalization on that side, or None. "auto" is "layer", or None for SELU.
        dropout: The rate after the activation. SELU gets `AlphaDropout`.
        seed: Makes the weights and the dropout repeatable.
    """

    def __init__(
        self,
        units: int,
        activation: Any = "relu",
        initializer: Any = "auto",
        normalization: str | None = "auto",
        dropout: float = 0.0,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.units = _checks.integer("units", units, 64)
        self.supports_masking = True
        self._recipe = Recipe(activation, initializer, normalization, dropout, seed)
        name = f"{self.name}_dense"
        inherited = {"dtype": self.dtype_policy, "trainable": self.trainable}
        self.stack = dense_layers(self._recipe, self.units, name, **inherited)

    def build(self, input_shape: tuple) -> None:
        build_all(self.stack, input_shape)

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        return call_all(self.stack, inputs)

    def compute_output_shape(self, input_shape: tuple) -> tuple:
        return (*input_shape[:-1], self.units)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "units": self.units, **self._recipe.get_config()}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "DenseBlock":
        return super().from_config(upgraded(config))
