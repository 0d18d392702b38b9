"""Many equal dense layers as one Keras layer."""

import math
import random
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_vanish import _activations, _backend, _checks, _memory, _seeds
from keras_vanish.initializers import by_depth
from keras_vanish.layers.shaped_activation import shaped

# How many ordinary layers' worth of change the whole stack makes in one Adam step.
_PLAIN_BUDGET, _RESIDUAL_BUDGET = 3.0, 10.0


@dataclass(frozen=True)
class _Step:
    activation: Any
    residual: bool

    def __call__(self, x: Any, kernel: Any, bias: Any) -> Any:
        output = self.activation(x) @ kernel + bias
        return x + output if self.residual else output


@keras.saving.register_keras_serializable("keras_vanish")
class DeepStack(keras.Layer):
    """`depth` dense layers of the input's width, run as one loop over stacked weights.

    Layer i computes `activation(x) @ kernel[i] + bias[i]`, and adds `x` if `residual`. So put a
    Dense layer before the stack and an activation after it. Inputs should have variance near 1.

    Kernels start orthogonal, and `kernel = initial_kernel + update_scale * kernel_change`. The
    optimizer trains only the change, so its steps shrink with depth whatever its learning rate,
    and weight decay pulls toward the start instead of toward zero.

    Args:
        depth: The number of layers, up to 100,000.
        activation: A name or function, shaped for the depth as by `ShapedActivation`.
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
        self.depth = _checks.integer("depth", depth, 100)
        _checks.integer("depth", depth, 100, high=by_depth.MAX_DEPTH)
        total = self.depth if total_depth is None else total_depth
        self.total_depth = _checks.integer("total_depth", total, depth, depth, by_depth.MAX_DEPTH)
        self.activation = _activations.check(activation)
        self.residual = _checks.flag("residual", residual)
        self.recompute = _checks.flag("recompute", recompute)
        self.seed = _checks.seed(seed)
        self.supports_masking = True
        self.input_spec = keras.InputSpec(min_ndim=2)
        budget = _RESIDUAL_BUDGET if residual else _PLAIN_BUDGET
        self.update_scale = budget / (self.total_depth + budget)
        # Skips already keep the signal, so their activation is only scaled to variance 1.
        self._step = _Step(shaped(self.activation, 1 if residual else self.total_depth), residual)
        self._kernel_seed = random.getrandbits(30) if seed is None else _seeds.derive(seed)

    def build(self, input_shape: tuple) -> None:
        depth, width = self.depth, input_shape[-1]
        # A saved model is built too, and may be wanted for inference alone.
        sizes = {"depth": depth, "width": width}
        _memory.check_size(sizes, depth * width * (width + 1), 0, _memory.HOLDING_BYTES)
        gain = 1 / math.sqrt(self.total_depth) if self.residual else 1.0

        def initial(shape: tuple, dtype: str) -> Any:
            kernels = gain * by_depth.orthogonal(tuple(shape), self._kernel_seed)
            return ops.convert_to_tensor(kernels.astype(dtype))

        shape, options = (depth, width, width), {"autocast": False}
        self.kernel_change = self.add_weight(shape, "zeros", name="kernel_change", **options)
        self.bias_change = self.add_weight(shape[:2], "zeros", name="bias_change", **options)
        self.initial_kernel = self.add_weight(
            shape, initial, trainable=False, name="initial_kernel", **options
        )
        self.input_spec = keras.InputSpec(min_ndim=2, axes={-1: width})

    @property
    def kernel(self) -> Any:
        """The (depth, width, width) kernels that the layers apply."""
        return self.initial_kernel + self.update_scale * self.kernel_change

    @property
    def bias(self) -> Any:
        """The (depth, width) biases that the layers apply."""
        return self.update_scale * self.bias_change

    def _weights(self) -> tuple:
        return ops.cast(self.kernel, self.compute_dtype), ops.cast(self.bias, self.compute_dtype)

    def call(self, inputs: Any) -> Any:
        x = ops.reshape(inputs, (-1, inputs.shape[-1]))
        x = _backend.apply_layers(self._step, x, self._weights(), self.recompute and self.depth > 1)
        return ops.reshape(x, ops.shape(inputs))

    def layer_outputs(self, inputs: Any) -> Any:
        """Return every layer's output for (batch, width) inputs, stacked on a new first axis."""
        return _backend.layer_outputs(self._step, inputs, self._weights())

    def prune(self, keep: np.ndarray) -> None:
        """Zero the kernel entries where `keep` is False, and give each layer its norm back."""
        kernel = ops.convert_to_numpy(self.kernel)
        pruned = np.where(keep, kernel, 0)
        # A small loss of gain in every layer would compound into a vanishing signal.
        before, after = (np.linalg.norm(k, axis=(1, 2), keepdims=True) for k in (kernel, pruned))
        factor = np.where(keep, before / np.where(after > 0, after, 1), 0)
        for variable in (self.initial_kernel, self.kernel_change):
            variable.assign(ops.convert_to_numpy(variable) * factor)

    def compute_output_shape(self, input_shape: tuple) -> tuple:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "depth": self.depth,
            "activation": _activations.serialize(self.activation),
            "residual": self.residual,
            "recompute": self.recompute,
            "total_depth": self.total_depth,
            "seed": self.seed,
            "shape": self._step.activation.get_config(),
            "update_scale": self.update_scale,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "DeepStack":
        layer = cls(**{k: v for k, v in config.items() if k not in ("shape", "update_scale")})
        layer.update_scale = config["update_scale"]
        layer._step = _Step(layer._step.activation.restored(config["shape"]), layer.residual)
        return layer
