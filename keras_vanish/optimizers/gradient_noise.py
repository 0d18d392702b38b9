"""An optimizer wrapper that adds annealed Gaussian noise to every gradient."""

import math
from contextlib import ExitStack
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_vanish import _backend, _checks, _seeds
from keras_vanish._backend import keras_internals, keras_version

MAX_WEIGHTS = 2**31 - 1
# Settings that live on the inner optimizer, and that callbacks and users look for on ours.
_SETTINGS = (
    "clipnorm",
    "clipvalue",
    "ema_momentum",
    "ema_overwrite_frequency",
    "global_clipnorm",
    "gradient_accumulation_steps",
    "loss_scale_factor",
    "use_ema",
    "weight_decay",
)


@keras.saving.register_keras_serializable("keras_vanish")
class GradientNoise(keras.optimizers.Optimizer):
    """Adds Gaussian noise of variance `eta / (1 + t) ** gamma` to every gradient entry.

    `t` counts updates from 0. The noise is added once per update, after unscaling,
    accumulation and clipping (Neelakantan et al. 2015, arXiv 1511.06807). It rescues some bad
    initialisations, and usually costs a healthy network accuracy.

    >>> optimizer = GradientNoise(keras.optimizers.SGD(0.1, clipnorm=10.0), eta=0.01)
    >>> round(optimizer.stddev, 3)
    0.1

    Args:
        inner_optimizer: A Keras optimizer or its name. Set the learning rate, clipping, weight
            decay and so on there.
        eta: The variance, not the deviation, at the first update. 0 turns the noise off.
        gamma: How fast the variance decays. 0 keeps it constant.
        seed: Any integer. None draws one from NumPy's global generator, which
            `keras.utils.set_random_seed` seeds.
        name: The optimizer's name.
    """

    def __init__(
        self,
        inner_optimizer: str | keras.optimizers.Optimizer = "sgd",
        eta: float = 0.01,
        gamma: float = 0.55,
        seed: int | None = None,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        for key, value in kwargs.items():
            remedy = f"Try GradientNoise(keras.optimizers.SGD({key}={value!r}))."
            raise _checks.refusal(key, "set on the inner optimizer, if at all", value, remedy)
        inner = _checks.keras_object("inner_optimizer", inner_optimizer, keras.optimizers, "adam")
        if isinstance(inner, keras.optimizers.LossScaleOptimizer | GradientNoise):
            raise _checks.refusal(
                "inner_optimizer",
                "neither a LossScaleOptimizer nor a GradientNoise",
                inner,
                "Wrap once, with loss scaling outside: LossScaleOptimizer(GradientNoise('adam')).",
            )
        eta, gamma = _checks.number("eta", eta, 0.01), _checks.number("gamma", gamma, 0.55)
        seed = _checks.seed(seed)
        super().__init__(learning_rate=0.0, name=name)
        for setting in _SETTINGS:
            del self.__dict__[setting]
        self.inner_optimizer = inner
        self.eta, self.gamma, self.seed = eta, gamma, seed
        entropy = np.random.randint(2**62, dtype="int64") if seed is None and eta else seed
        words = _backend.shared_key([_seeds.derive(entropy, word) for word in range(2)])
        # A variable, so that checkpoints carry it even where the seed was None.
        self._key = self.add_variable(
            (2,),
            lambda shape, dtype: ops.convert_to_tensor(words, dtype),
            dtype=_backend.COUNTER_DTYPE,
            aggregation="only_first_replica",
            name="noise_key",
        )

    def __getattr__(self, name: str) -> Any:
        if name in (*_SETTINGS, "optimizers", *keras_internals.EMA_ATTRIBUTES):
            return getattr(self.inner_optimizer, name)
        return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in (*_SETTINGS, "learning_rate") and "inner_optimizer" in vars(self):
            setattr(self.inner_optimizer, name, value)
        else:
            super().__setattr__(name, value)

    @property
    def stddev(self) -> float:
        """The deviation of the noise in the next update."""
        return math.sqrt(self.eta) * (1 + int(ops.convert_to_numpy(self.iterations))) ** (
            -self.gamma / 2
        )

    @property
    def iterations(self) -> Any:
        return self.inner_optimizer.iterations

    @property
    def learning_rate(self) -> Any:
        return self.inner_optimizer.learning_rate

    @property
    def variables(self) -> list[keras.Variable]:
        return [*self.inner_optimizer.variables, self._key]

    def build(self, variables: list[keras.Variable]) -> None:
        if missing := keras_version.lacking("optimizer", self.inner_optimizer):
            raise keras_version.unsupported("GradientNoise", missing)
        size = sum(math.prod(variable.shape) for variable in variables)
        if size > MAX_WEIGHTS:
            rule = f"at most {MAX_WEIGHTS:,} weights in all"
            raise _checks.refusal("variables", rule, size, "Freeze some layers.")
        if not self.inner_optimizer.built:
            self.inner_optimizer.build(variables)
        keras_internals.adopt_variables(self, variables)
        self.built = True

    def apply_gradients(self, grads_and_vars: Any) -> Any:
        super().apply_gradients(grads_and_vars)
        return self.iterations

    def apply(self, grads: list, trainable_variables: list | None = None) -> None:
        if not self.built and trainable_variables:
            self.build(list(trainable_variables))
        inner = self.inner_optimizer
        with ExitStack() as stack:
            for index, part in enumerate(getattr(inner, "optimizers", [inner]) if self.eta else []):
                noisy = partial(self._add_noise, part, index)
                stack.enter_context(keras_internals.before_update_step(part, noisy))
            inner.apply(grads, trainable_variables)

    def _add_noise(self, part: keras.Optimizer, index: int, grads: list, variables: list) -> list:
        step = part.iterations + 0  # A tensor, even where `iterations` is a variable.
        stddev = math.sqrt(self.eta) * (1.0 + ops.cast(step, "float32")) ** (-self.gamma / 2)
        shapes = [tuple(variable.shape) for variable in variables]
        return _backend.add_noise(grads, shapes, stddev, self._key.value + index, step)

    def scale_loss(self, loss: Any) -> Any:
        return self.inner_optimizer.scale_loss(loss)

    def finalize_variable_values(self, var_list: list[keras.Variable]) -> None:
        self.inner_optimizer.finalize_variable_values(var_list)

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        self.inner_optimizer.exclude_from_weight_decay(var_list, var_names)

    def set_weights(self, weights: list[np.ndarray]) -> None:
        if not self.built or len(weights) != len(self.variables):
            rule = f"{len(self.variables)} arrays, one for each variable of a built optimizer"
            raise _checks.refusal("weights", rule, len(weights), "Call `build` first.")
        self.inner_optimizer.set_weights(weights[:-1])
        self._key.assign(weights[-1])

    # Keras saves the inner optimizer by itself, so only the key is ours to store.
    def save_own_variables(self, store: Any) -> None:
        store["0"] = self._key.numpy()

    def load_own_variables(self, store: Any) -> None:
        if "0" in store.keys():  # noqa: SIM118 (not a dict)
            self._key.assign(store["0"])

    def get_config(self) -> dict[str, Any]:
        inner = keras.optimizers.serialize(self.inner_optimizer)
        if type(self.inner_optimizer).__module__.startswith("keras.src.backend."):
            # torch swaps in its own classes, which no other backend can run.
            inner.update(module="keras.optimizers", registered_name=None)
        return {
            "name": self.name,
            "inner_optimizer": inner,
            "eta": self.eta,
            "gamma": self.gamma,
            "seed": self.seed,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "GradientNoise":
        inner = keras.optimizers.deserialize(dict(config["inner_optimizer"]), custom_objects)
        return cls(**{**config, "inner_optimizer": inner})
