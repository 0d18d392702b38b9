"""Every undocumented Keras name that we use. tests/test_keras_internals.py checks each one."""

import copy
import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import keras

from keras_vanish._backend.patching import intercepted, replaced

# Read by `SwapEMAWeights`, which looks only one wrapper deep.
EMA_ATTRIBUTES = ("_model_variables_moving_average",)
_TRAINING_STATE = (
    "_compile_config", "_compile_loss", "_compile_metrics", "_compiled_trainable_state",
    "_loss_tracker", "history", "optimizer", "predict_function", "test_function",
    "train_function",
)  # fmt: skip


def before_update_step(optimizer: keras.Optimizer, hook: Callable) -> AbstractContextManager:
    """Pass gradients through `hook` once they are unscaled, accumulated and clipped."""

    def update_step(method: Callable, grads: list, variables: list, learning_rate: Any) -> None:
        method(hook(grads, variables), variables, learning_rate)

    return intercepted(optimizer, "_backend_update_step", update_step)


def train_function_for(model: keras.Model, step: Callable) -> Callable:
    """Return the `train_function` that the model would have if `step` were its `train_step`."""
    with replaced(model, "train_step", step), replaced(model, "train_function", None):
        model.make_train_function()
        return model.train_function


def optimized_variables(optimizer: keras.Optimizer) -> list[keras.Variable]:
    return list(optimizer._trainable_variables)


def adopt_variables(wrapper: keras.Optimizer, variables: list[keras.Variable]) -> None:
    """Tell `stateless_apply` which variables a wrapper trains, without allocating slots."""
    vars(wrapper)["_trainable_variables"] = list(variables)


def schedule_of(optimizer: keras.Optimizer) -> Callable[[int], Any]:
    """Return the learning rate as a function of the step."""
    rate = optimizer._learning_rate
    if isinstance(rate, keras.optimizers.schedules.LearningRateSchedule):
        return rate
    return lambda step: optimizer.learning_rate


def spared_from_decay(optimizer: keras.Optimizer, model: keras.Model) -> list[keras.Variable]:
    """Return the weights that `exclude_from_weight_decay` named. No config holds them."""
    keys = getattr(optimizer, "_exclude_from_weight_decay", ())
    pattern = getattr(optimizer, "_exclude_from_weight_decay_pattern", None)
    return [
        weight
        for weight in model.trainable_weights
        if optimizer._var_key(weight) in keys or (pattern and pattern.search(weight.name))
    ]


def constrained(variable: keras.Variable, constraint: Callable) -> AbstractContextManager:
    """Apply `constraint(own_constraint_or_None, value)` for a while. It may run more than once."""
    # Under a strategy, loss scaling hands the update to other threads.
    return intercepted(variable, "_constraint", constraint, any_thread=True)


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    return list(layer._layers)


def all_layers(layer: keras.Layer) -> list[keras.Layer]:
    """Return the layer and everything inside it, each once."""
    return layer._flatten_layers()


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    """Return the weights that the layer holds itself, not through a sublayer."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def built_shape(layer: keras.Layer) -> tuple:
    """Return the input shape that a layer with one input was built for."""
    return (None, *next(iter(layer._build_shapes_dict.values()))[1:])


def copy_lambda(layer: keras.layers.Lambda, name: str) -> keras.layers.Lambda:
    arguments = (layer.function, layer._output_shape, layer.mask, layer.arguments)
    return keras.layers.Lambda(*arguments, name=name, dtype=layer.dtype_policy)


def copy_attributes(layers: list[keras.Layer], copies: dict[int, Any]) -> keras.Layer:
    """Copy the first of `layers`, or a metric, attribute by attribute.

    `copy.deepcopy` would use its config. The rest of `layers` lie inside it. `copies` holds, by
    `id`, what is copied already.
    """
    originals = [*layers, *(metric for layer in layers for metric in layer._metrics)]
    # `__new__` ties each copy's `build` to the copy.
    memo = {**copies, **{id(item): item.__new__(item.__class__) for item in originals}}
    # Modules cannot be copied, and a SeedGenerator holds one.
    memo.update({id(module): module for module in list(sys.modules.values())})
    for item in originals:
        state = {
            name: None if name in _TRAINING_STATE else _untracked(value)
            for name, value in vars(item).items()
            if name != "build" and not name.startswith("_self_")
        }
        state.update(_inbound_nodes=[], _outbound_nodes=[], _tracked=[])
        vars(memo[id(item)]).update(copy.deepcopy(state, memo))
    return memo[id(layers[0])]


def _untracked(value: Any) -> Any:
    """Tracked containers would try to add their copied contents to a layer a second time."""
    if not type(value).__name__.startswith("Tracked"):
        return value
    if isinstance(value, dict):
        return {key: _untracked(item) for key, item in value.items()}
    return (set if isinstance(value, set) else list)(map(_untracked, value))


def takes_training(model: keras.Model) -> bool:
    return model._call_has_training_arg


def compile_arguments(model: keras.Model) -> dict[str, Any]:
    """Return the arguments of the last `compile` call, as objects."""
    return dict(model._compile_config.config)


def copy_of_loss(model: keras.Model) -> Any:
    """Return a throwaway copy of the compiled loss, which builds and keeps metrics when used."""
    loss = model._compile_loss
    if loss is None:
        return None
    return type(loss)(loss._user_loss, loss._user_loss_weights, output_names=loss.output_names)


def compute_loss(model: keras.Model, loss: Any, batch: tuple, y_pred: Any) -> Any:
    """Call the model's `compute_loss`, whichever signature it has, on a `copy_of_loss`."""
    x, y, sample_weight = batch
    with replaced(model, "_compile_loss", loss):
        return model._compute_loss(x, y, y_pred, sample_weight=sample_weight, training=True)


def is_functional(model: keras.Layer) -> bool:
    return isinstance(model, keras.Model) and isinstance(model, keras.Function)


def input_structure(model: keras.Model) -> Any:
    return model._inputs_struct


def replay(model: keras.Model, inputs: Any, call: Callable) -> Any:
    """Run a functional model's graph, calling `call(operation, *args, **kwargs)` at each node."""
    return model._run_through_graph(inputs, operation_fn=lambda op: op, call_fn=call)


def fit_arguments(model: keras.Model) -> dict[str, Any]:
    """Return the arguments of the `fit` call that is running `model`, if there is one.

    Keras shows a callback neither its siblings nor the validation settings, and ours need both.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "fit" and frame.f_locals.get("self") is model:
            names = ("callbacks", "initial_epoch", "validation_data", "validation_freq")
            if isinstance(frame.f_locals.get("callbacks"), keras.callbacks.CallbackList):
                return {name: frame.f_locals[name] for name in names}
        frame = frame.f_back
    return {}


def metric_direction(model: keras.Model, name: str) -> str | None:
    """Return "up" or "down" for a compiled metric that says which way is better."""
    for outer in model.metrics:
        for metric in getattr(outer, "metrics", [outer]):
            if name == metric.name or name.endswith(f"_{metric.name}"):
                return getattr(metric, "_direction", None)
    return None
