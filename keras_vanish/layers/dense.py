"""The output layer of a builder's model."""

from typing import Any

import keras

from keras_vanish.layers import _logits


# Keras files weights under the name of their layer's class. Under any other name, this layer
# could not load weights that were saved from a stock one, nor the other way round.
@keras.saving.register_keras_serializable("keras_vanish")
class Dense(keras.layers.Dense):
    """Keras's `Dense`, but it refuses a loss that would take its logits for probabilities.

    The check is here, and not in `compile`, so that it holds in any graph that ends in this layer.

    >>> model = keras.Sequential([keras.Input((4,)), Dense(3)])
    >>> model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    """

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        if self.activation is keras.activations.linear:
            _logits.check_loss(self, bool(training))
        return super().call(inputs)
