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
from keras_vanish.initializers import by_depth
from keras_vanish.layers._stack_design import Design, Step
from keras_vanish.layers.shaped_activation import Shaped, shaped

# How many ordinary layers' worth of change a whole stack of format 1 makes in one Adam step.
_OLD_PLAIN_BUDGET, _OLD_RESIDUAL_BUDGET = 3.0, 10.0


class _Drawn(keras.Initializer):
    """Draws one of a stack's variables."""

    def __init__(self, draw: Callable, seed: int) -> None:
        self.draw, self.seed = draw, seed

    def __call__(self, shape: tuple, dtype: str | None = None) -> Any:
        return ops.convert_to_tensor(self.draw(tuple(shape), self.seed).astype(dtype, copy=False))


@keras.saving.register_keras_serializable("keras_vanish")
class DeepStack(keras.Layer):
    """`depth` dense layers of the input's width, run as one loop over stacked weights.

    Layer i computes `activation(x) @ kernel[i] + bias[i]`, so put a Dense layer before the stack
    and an activation after it. With `residual`, each two layers form a block that adds
    `activation(x @ kernel[i] + bias[i]) @ kernel[i + 1] + bias[i + 1]` to `x`.

    The stack starts close to the identity, and `kernel = initial_kernel + update_scale *
    kernel_change`. The optimizer trains the change with the kernel's own gradient, so under any
    optimizer and rate the whole stack moves as far as a few ordinary layers would.

    Args:
        depth: The number of layers, up to 100,000.
        activation: A name or function. Without skips, one that saturates, such as tanh, is
            zoomed in on as by `ShapedActivation`.
        residual: Add a skip connection around each two layers.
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
        # Set in a stack that was saved in format 1, and so must compute as it did then.
        self._old_scale: float | None = None

    def build(self, input_shape: tuple) -> None:
        depth, width = self.depth, input_shape[-1]
        # A saved model is built too, and may be wanted for inference alone.
        sizes = {"depth": depth, "width": width}
        _memory.check_size(sizes, depth * width * (width + 1), 0, _memory.HOLDING_BYTES)
        shape = (depth, width, width)
        draws = self.initializers(self.seed)
        add = partial(self.add_weight, autocast=False)
        self.kernel_change = add(shape, draws[0], name="kernel_change")
        self.bias_change = add(shape[:2], draws[1], name="bias_change")
        self.initial_kernel = add(shape, draws[2], trainable=False, name="initial_kernel")
        self.update_scale = add(shape[:1], draws[3], trainable=False, name="update_scale")
        self.input_spec = keras.InputSpec(min_ndim=2, axes={-1: width})

    def initializers(self, seed: int | None = None) -> list[keras.Initializer]:
        """Return what draws a new start for each of `weights`."""
        design, depths = self._design, (self.depth, self.total_depth)
        rates = design.rates(*depths).astype("float32")
        if self._old_scale:
            rates[:] = self._old_scale

        def kernels(share: np.ndarray, shape: tuple, seed: int) -> np.ndarray:
            values = design.kernels(*depths, shape[-1], seed)
            values *= share[:, None, None]
            return values

        def biases(shape: tuple, seed: int) -> np.ndarray:
            return design.biases(*shape, seed) / rates[:, None]

        # The change starts as a whole kernel, not at zero. Lamb, which steps in proportion to a
        # variable's size, and weight decay then treat it as they would an ordinary one.
        change, rest = 1 / np.maximum(rates, 1), 1 - np.minimum(rates, 1)
        draws = [partial(kernels, change), biases, partial(kernels, rest), lambda *_: rates]
        seed = random.getrandbits(30) if seed is None else _seeds.derive(seed)
        return [_Drawn(draw, seed) for draw in draws]

    @property
    def kernel(self) -> Any:
        """The (depth, width, width) kernels that the layers apply."""
        return self.initial_kernel + self._scaled(
            self.kernel_change, self.update_scale[:, None, None]
        )

    @property
    def bias(self) -> Any:
        """The (depth, width) biases that the layers apply."""
        return self._scaled(self.bias_change, self._design.bias_rate * self.update_scale[:, None])

    @property
    def gradient_scale(self) -> float:
        """The gradient of a change, over that of the weight which the layers apply."""
        return self._old_scale or 1.0

    def _scaled(self, change: keras.Variable, scale: Any) -> Any:
        if self._old_scale:
            return scale * change
        # Scaling the gradient too would slow SGD by the square of `scale`.
        fixed = ops.stop_gradient(change.value + 0)
        return scale * fixed + (change - fixed)

    def _loop(self, inputs: Any) -> tuple[Any, tuple, tuple]:
        """Return the input, the weights of each turn of the loop, and those of a last odd layer."""
        # In 16 bits, each layer's small step would be rounded away.
        dtype = self.compute_dtype if self._old_scale else self.variable_dtype
        x, kernel, bias = (ops.cast(value, dtype) for value in (inputs, self.kernel, self.bias))
        if self._design.start != "blocks":
            return x, (kernel, bias), ()
        last = (kernel[-1], bias[-1]) if self.depth % 2 else ()
        whole = self.depth - self.depth % 2
        return x, (kernel[:whole:2], bias[:whole:2], kernel[1:whole:2], bias[1:whole:2]), last

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        x, rows, last = self._loop(ops.reshape(inputs, (-1, inputs.shape[-1])))
        step, turns = self._design.step, rows[0].shape[0]
        if turns:
            x = _backend.apply_layers(step, x, rows, self.recompute and turns > 1, training)
        x = step(x, *last) if last else x
        return ops.reshape(ops.cast(x, self.compute_dtype), ops.shape(inputs))

    def layer_outputs(self, inputs: Any) -> Any:
        """Return every layer's output for (batch, width) inputs, stacked on a new first axis.

        Both layers of a residual block give the block's.
        """
        x, rows, last = self._loop(inputs)
        step, outputs = self._design.step, []
        if rows[0].shape[0]:
            outputs.append(ops.repeat(_backend.layer_outputs(step, x, rows), len(rows) // 2, 0))
        if last:
            outputs.append(step(outputs[0][-1] if outputs else x, *last)[None])
        return ops.concatenate(outputs)

    def prune(self, keep: np.ndarray) -> None:
        """Zero the kernel entries where `keep` is False."""
        factor = keep
        if self._design.start == "orthogonal":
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
        if isinstance(activation := self._design.step.activation, Shaped):
            config["shape"] = activation.get_config()
        return {**config, "update_scale": self._old_scale} if self._old_scale else config

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "DeepStack":
        layer = cls(**{k: v for k, v in config.items() if k not in ("shape", "update_scale")})
        if "update_scale" in config:
            layer._use_format_1(config["update_scale"])
        if "shape" in config:
            step = layer._design.step
            assert isinstance(step.activation, Shaped)
            step = replace(step, activation=step.activation.restored(config["shape"]))
            layer._design = replace(layer._design, step=step)
        return layer

    # Format 1 had a shaped activation, a skip around each layer, and one scale in its config.

    def _use_format_1(self, scale: float | None = None) -> None:
        budget = _OLD_RESIDUAL_BUDGET if self.residual else _OLD_PLAIN_BUDGET
        self._old_scale = scale or budget / (self.total_depth + budget)
        activation = shaped(self.activation, 1 if self.residual else self.total_depth)
        self._design = Design("orthogonal", Step(activation, self.residual))

    def save_own_variables(self, store: Any) -> None:
        # Three variables tell a file of weights alone that it is in format 1.
        for index, variable in enumerate(self._stored()[: 3 if self._old_scale else 4]):
            store[str(index)] = variable.numpy()

    def load_own_variables(self, store: Any) -> None:
        if not self.built or len(store.keys()) != 3:
            if self._old_scale:
                self._old_scale = None
                self._design = Design.choose(self.activation, self.residual, self.total_depth)
            super().load_own_variables(store)
            return
        for index, variable in enumerate(self._stored()[:3]):
            variable.assign(store[str(index)])
        if not self._old_scale:
            self._use_format_1()
        self.update_scale.assign(np.full(self.depth, self._old_scale))

    def _stored(self) -> list[keras.Variable]:
        return [self.kernel_change, self.bias_change, self.initial_kernel, self.update_scale]
