"""Many equal dense layers as one Keras layer."""

import random
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_vanish import _activations, _backend, _checks, _memory, _seeds
from keras_vanish.initializers import by_depth, mirrored
from keras_vanish.layers._stack_design import Design, Step
from keras_vanish.layers.shaped_activation import Shaped, shaped

# How many ordinary layers' worth of change a whole stack of format 1 makes in one Adam step.
_OLD_PLAIN_BUDGET, _OLD_RESIDUAL_BUDGET = 3.0, 10.0


@keras.saving.register_keras_serializable("keras_vanish")
class DeepStack(keras.Layer):
    """`depth` dense layers of the input's width, run as one loop over stacked weights.

    Layer i computes `activation(x) @ kernel[i] + bias[i]`, so put a Dense layer before the stack
    and an activation after it. With `residual`, each layer also adds its `x`.

    The stack starts close to the identity, and `kernel = initial_kernel + update_scale *
    kernel_change`. The optimizer trains the change with the kernel's own gradient, so under any
    optimizer the whole stack moves as far as a few ordinary layers would.

    Args:
        depth: The number of layers, up to 100,000.
        activation: A name or function. Without skips, one that saturates, such as tanh, is
            zoomed in on as by `ShapedActivation`.
        residual: Add a skip connection around each layer.
        recompute: Keep about `2 * sqrt(depth)` activations instead of `depth`, and pay with a
            second forward pass.
        total_depth: The depth to solve for, if the network has more layers than this stack.
        seed: Makes the kernels repeatable.
    """

    def __init__(
        self,
        depth: int,
        activation: Any = "relu",
        residual: bool = False,
        recompute: bool = False,
        total_depth: int | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.depth = _checks.integer("depth", depth, 100, high=by_depth.MAX_DEPTH)
        total = self.depth if total_depth is None else total_depth
        self.total_depth = _checks.integer("total_depth", total, depth, depth, by_depth.MAX_DEPTH)
        self.activation = _activations.check(activation)
        self.residual = _checks.flag("residual", residual)
        self.recompute = _checks.flag("recompute", recompute)
        self.seed = _checks.seed(seed)
        self.supports_masking = True
        self.input_spec = keras.InputSpec(min_ndim=2)
        self._design = Design.choose(self.activation, self.residual, self.total_depth)
        self.update_scale = mirrored.update_scale(self.total_depth)
        self._is_format_1 = False

    def build(self, input_shape: tuple) -> None:
        depth, width = self.depth, input_shape[-1]
        # A saved model is built too, and may be wanted for inference alone.
        sizes = {"depth": depth, "width": width}
        _memory.check_size(sizes, depth * width * (width + 1), 0, _memory.HOLDING_BYTES)
        shape = (depth, width, width)
        add, start = partial(self.add_weight, autocast=False), self.initializers(self.seed)
        self.kernel_change = add(shape, start[0], name="kernel_change")
        self.bias_change = add(shape[:2], start[1], name="bias_change")
        self.initial_kernel = add(shape, start[2], trainable=False, name="initial_kernel")
        self.input_spec = keras.InputSpec(min_ndim=2, axes={-1: width})

    def initializers(self, seed: int | None = None) -> list[keras.Initializer]:
        """Return what draws a new start for each of `weights`."""
        seed = random.getrandbits(30) if seed is None else _seeds.derive(seed)
        # The change starts as the layer's whole map, any skip included, and not at zero. Lamb,
        # which steps in proportion to a variable's size, and weight decay then act as usual.
        skip, scale = float(self.residual), self.update_scale
        change, rest = _Start(self, 1, skip, seed), _Start(self, 1 - scale, -scale * skip, seed)
        return [change, keras.initializers.Zeros(), rest]

    @property
    def kernel(self) -> Any:
        """The (depth, width, width) kernels that the layers apply."""
        return self.initial_kernel + self._scaled(self.kernel_change, self.update_scale)

    @property
    def bias(self) -> Any:
        """The (depth, width) biases that the layers apply."""
        return self._scaled(self.bias_change, self._design.bias_rate * self.update_scale)

    @property
    def function(self) -> Callable:
        """The activation that the layers apply, shaped if it needs to be."""
        return self._design.step.activation

    @property
    def gradient_scale(self) -> float:
        """The gradient of a change, over that of the weight which the layers apply."""
        return self.update_scale if self._is_format_1 else 1.0

    def _scaled(self, change: keras.Variable, scale: float) -> Any:
        if self._is_format_1:
            return scale * change
        # Scaling the gradient too would slow SGD by the square of `scale`.
        fixed = ops.stop_gradient(change.value + 0)
        return scale * fixed + (change - fixed)

    def _operands(self, inputs: Any) -> tuple[Any, tuple]:
        # In 16 bits, each layer's small step would be rounded away.
        dtype = self.compute_dtype if self._is_format_1 else self.variable_dtype
        return ops.cast(inputs, dtype), (ops.cast(self.kernel, dtype), ops.cast(self.bias, dtype))

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        x, weights = self._operands(ops.reshape(inputs, (-1, inputs.shape[-1])))
        recompute = self.recompute and self.depth > 1
        x = _backend.apply_layers(self._design.step, x, weights, recompute, training)
        return ops.reshape(ops.cast(x, self.compute_dtype), ops.shape(inputs))

    def layer_outputs(self, inputs: Any) -> Any:
        """Return every layer's output for (batch, width) inputs, stacked on a new first axis."""
        return _backend.layer_outputs(self._design.step, *self._operands(inputs))

    def prune(self, keep: np.ndarray) -> None:
        """Zero the kernel entries where `keep` is False."""
        factor = keep
        if self._design.family == "other":
            # A small loss of gain in every layer would compound, so each gets its norm back.
            kernel = ops.convert_to_numpy(self.kernel)
            before, after = (np.linalg.norm(k, axis=(1, 2)) for k in (kernel, kernel * keep))
            factor = keep * (before / np.where(after > 0, after, 1))[:, None, None]
        for variable in (self.initial_kernel, self.kernel_change):
            variable.assign(ops.convert_to_numpy(variable) * factor)

    def compute_output_shape(self, input_shape: tuple) -> tuple:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        config = {
            **super().get_config(),
            "depth": self.depth,
            "activation": _activations.serialize(self.activation),
            "residual": self.residual,
            "recompute": self.recompute,
            "total_depth": self.total_depth,
            "seed": self.seed,
        }
        return {**config, **self._constants()}

    def _constants(self) -> dict[str, Any]:
        """Saved weights fit the numbers that they were trained with, so files carry their own."""
        activation = self._design.step.activation
        return {
            "format": 1 if self._is_format_1 else 2,
            "shape": activation.get_config() if isinstance(activation, Shaped) else None,
            "update_scale": self.update_scale,
        }

    def _restore(self, constants: dict[str, Any]) -> None:
        self._is_format_1 = constants.get("format", 1) == 1
        self._design = Design.choose(self.activation, self.residual, self.total_depth)
        if self._is_format_1:
            # It shaped every activation, and its change started at zero and had a small gradient.
            activation = shaped(self.activation, 1 if self.residual else self.total_depth)
            self._design = Design("other", Step(activation, self.residual))
        budget = _OLD_RESIDUAL_BUDGET if self.residual else _OLD_PLAIN_BUDGET
        self.update_scale = constants.get("update_scale", budget / (self.total_depth + budget))
        if constants.get("shape") and isinstance(old := self._design.step.activation, Shaped):
            step = Step(old.restored(constants["shape"]), self.residual)
            self._design = replace(self._design, step=step)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "DeepStack":
        constants = {k: v for k, v in config.items() if k in ("format", "shape", "update_scale")}
        layer = cls(**{key: value for key, value in config.items() if key not in constants})
        if constants:
            layer._restore(constants)
        return layer

    # A file of weights alone has no config, so it holds the format in one more entry.

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        if self.built and not self._is_format_1:
            store["format"] = np.array(2)

    def load_own_variables(self, store: Any) -> None:
        keys = list(store.keys())
        super().load_own_variables({key: store[key] for key in keys if key != "format"})
        if "format" not in keys and keys and not self._is_format_1:
            self._restore({})
        elif "format" in keys and self._is_format_1:
            self._restore({"format": 2, "update_scale": mirrored.update_scale(self.total_depth)})


class _Start(keras.Initializer):
    """Draws a share of a stack's starting kernels, plus a multiple of the identity."""

    def __init__(self, stack: DeepStack, share: float, identity: float, seed: int) -> None:
        self.draw = partial(stack._design.kernels, stack.depth, stack.total_depth)
        self.share, self.identity, self.seed = share, identity, seed

    def __call__(self, shape: tuple, dtype: str | None = None) -> Any:
        values = self.draw(shape[-1], self.seed)
        values *= self.share
        values += self.identity * np.eye(shape[-1])
        return ops.convert_to_tensor(values.astype(dtype, copy=False))
