"""Every use of an undocumented Keras name. `keras_version` checks that they are there."""

import copy
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import keras

from keras_vanish._backend.patching import intercepted, replaced

# Read by `SwapEMAWeights`, which looks only one wrapper deep.
EMA_ATTRIBUTES = ("_model_variables_moving_average",)
_FIT_LOCALS = {
    "callbacks", "epoch_iterator", "epochs", "initial_epoch", "validation_data", "validation_freq",
    "x",
}  # fmt: skip
_TRAINING_STATE = (
    "_compile_config", "_compile_loss", "_compile_metrics", "_compiled_trainable_state",
    "_loss_tracker", "history", "optimizer", "predict_function", "test_function",
    "train_function",
)  # fmt: skip
_BOOKKEEPING = (
    "name", "_call_signature", "_compiled_trainable_state", "_inbound_nodes", "_input_spec",
    "_loss_ids", "_nodes", "_outbound_nodes", "_parent_path", "_path", "_tracked", "_tracker",
)  # fmt: skip


def before_update_step(optimizer: keras.Optimizer, hook: Callable) -> AbstractContextManager:
    """Pass gradients through `hook` once they are unscaled, accumulated and clipped."""

    def update_step(method: Callable, grads: list, variables: list, learning_rate: Any) -> None:
        method(hook(grads, variables), variables, learning_rate)

    return intercepted(optimizer, "_backend_update_step", update_step)


def changed_rate(optimizer: keras.Optimizer, change: Callable) -> AbstractContextManager:
    """Pass the learning rate through `change`, whether a schedule or a callback has set it."""
    # Under a strategy, other threads read it too.
    return intercepted(optimizer, "_get_current_learning_rate", lambda get: change(get()), True)


def checking_every_row(scaler: keras.Optimizer) -> AbstractContextManager:
    """Keras makes a sparse gradient dense by overwriting, which can hide a row's infinity."""

    def check_finite(method: Callable, grads: list) -> Any:
        return method([g.values if hasattr(g, "dense_shape") else g for g in grads])

    return intercepted(scaler, "check_finite", check_finite, any_thread=True)


def stored_value(variable: Any) -> Any:
    """Inside a mixed-precision layer, `variable.value` is a 16-bit copy and not the storage."""
    return variable._value if isinstance(variable, keras.Variable) else variable


def rate_variable(optimizer: keras.Optimizer) -> Any:
    """Return the variable that a scheduler sets, or else the schedule."""
    return optimizer._learning_rate


def has_own(model: keras.Model, method: str) -> bool:
    """Say whether the model's class overrides a method of `keras.Model`."""
    return getattr(type(model), method) is not getattr(keras.Model, method)


def loss_trackers(model: keras.Model) -> list[keras.Metric]:
    """Return the means into which a step may put its loss. Those of single outputs are left out."""
    by_output = getattr(model._compile_loss, "metrics", [])
    means = (m for m in model.metrics if type(m) is keras.metrics.Mean and m not in by_output)
    return [metric for metric in means if "loss" in metric.name]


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


@contextmanager
def unpenalised(variable: keras.Variable) -> Iterator[None]:
    regularizer, variable.regularizer = variable.regularizer, None
    try:
        yield
    finally:
        variable.regularizer = regularizer


def rename(variable: keras.Variable, path: str) -> None:
    """Some optimizers choose by a variable's path, which a copy would otherwise make up anew."""
    variable._path = path


def stand_in(variable: keras.Variable, value: Any) -> keras.Variable:
    """Return another variable that an optimizer treats alike: some go by the path or the value."""
    # On torch a variable shares memory with its first value.
    copy = keras.Variable(keras.ops.copy(value), dtype=variable.dtype, name=variable.name)
    copy.constraint = variable.constraint
    rename(copy, variable.path)
    return copy


def optimizer_map(optimizer: keras.Optimizer) -> Any:
    """Return what gives each variable its member of a `MultiOptimizer`. None for any other."""
    return getattr(optimizer, "_optimizer_map", None)


def is_stock(item: Any) -> bool:
    """Say whether a class or a function is Keras's own."""
    return (getattr(item, "__module__", None) or "").startswith("keras.")


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    return layer._flatten_layers(include_self=False, recursive=False)


def all_layers(layer: keras.Layer) -> list[keras.Layer]:
    """Return the layer and everything inside it, each once."""
    return layer._flatten_layers()


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    """Return the weights that the layer holds itself, not through a sublayer."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def built_shape(layer: keras.Layer) -> tuple:
    """Return the shape of the first input that a layer was built for, or () if it is not known."""
    return tuple(next(iter((layer._build_shapes_dict or {}).values()), ()))


def lambda_arguments(layer: keras.layers.Lambda) -> dict[str, Any]:
    """Its config holds bytecode, which Keras refuses to load."""
    found = {"output_shape": layer._output_shape, "arguments": layer.arguments or None}
    return {"function": layer.function, "mask": layer.mask, **found}


def wrapped_loss(function: Callable) -> keras.Loss:
    """Return the object that `compile` makes of a function. Its class has no public name."""
    return keras.losses.MeanSquaredError.__base__(
        function, name=getattr(function, "__name__", None)
    )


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


def takes_training(layer: keras.Layer) -> bool:
    return "training" in inspect.signature(layer.call).parameters


def compile_arguments(model: keras.Model) -> dict[str, Any]:
    """Return the arguments of the last `compile` call, as objects."""
    return dict(model._compile_config.config)


def given_metrics(model: keras.Model) -> list:
    """Return the `metrics` and the `weighted_metrics` that `compile` was given."""
    arguments = compile_arguments(model) if hasattr(model, "_compile_config") else {}
    return [arguments.get("metrics"), arguments.get("weighted_metrics")]


def meaningful_attributes(item: Any) -> dict[str, Any]:
    """Return what a Keras object holds, without names, caches and ids, which differ by copy."""
    return {
        name: value
        for name, value in vars(item).items()
        if name not in _BOOKKEEPING and not name.startswith("_self_")
    }


def copy_of_loss(model: keras.Model) -> Any:
    """Return a throwaway copy of the compiled loss, which builds and keeps metrics when used."""
    loss = model._compile_loss
    if loss is None:
        return None
    return type(loss)(loss._user_loss, loss._user_loss_weights, output_names=loss.output_names)


def compiled_like(loss: Any, single: Any) -> Any:
    """Return one output's loss as `compile` would wrap it, given a `copy_of_loss`."""
    return type(loss)(single)


def given_loss(loss: Any) -> Any:
    """Return the `loss` argument of `compile`, from a `copy_of_loss`."""
    return None if loss is None else loss._user_loss


def compute_loss(model: keras.Model, loss: Any, batch: tuple, y_pred: Any) -> Any:
    """Call the model's `compute_loss`, whichever signature it has, on a `copy_of_loss`."""
    x, y, sample_weight = batch
    takes_mode = "training" in inspect.signature(model.compute_loss).parameters
    with replaced(model, "_compile_loss", loss):
        mode = {"training": True} if takes_mode else {}
        return model.compute_loss(x, y, y_pred, sample_weight, **mode)


def is_functional(model: keras.Layer) -> bool:
    return isinstance(model, keras.Model) and isinstance(model, keras.Function)


def input_structure(model: keras.Model) -> Any:
    return model.input


def output_structure(model: keras.Model) -> Any:
    return model.output if is_functional(model) else model.outputs[0]


def nodes(model: keras.Model) -> list[tuple[keras.Operation, tuple, dict, list]]:
    """Return each call in a functional model, in order: the operation, arguments and outputs."""
    return [
        (node.operation, node.arguments.args, node.arguments.kwargs, node.outputs)
        for depth in sorted(model._nodes_by_depth, reverse=True)
        for node in model._nodes_by_depth[depth]
        if not node.is_input
    ]


def replay(model: keras.Model, inputs: Any, call: Callable) -> Any:
    """Run a functional model's graph, calling `call(operation, *args, **kwargs)` at each node."""
    return model._run_through_graph(inputs, operation_fn=lambda op: op, call_fn=call)


def fit_locals(model: keras.Model | None) -> dict[str, Any]:
    """Return the local variables of the `fit` call that is running `model`, or any model.

    Keras shows a callback neither its siblings nor the validation settings, and ours need both.
    The result is empty outside `fit`.
    """
    found = _locals_of(["fit"], model)
    return found if found.keys() >= _FIT_LOCALS else {}


def is_fitting_or_evaluating(model: keras.Model) -> bool:
    return bool(_locals_of(["fit", "evaluate"], model))


def is_in_a_train_step() -> bool:
    """Say whether a model's `train_step` is running or being traced, Keras's or the user's."""
    frame = inspect.currentframe()
    while frame is not None:
        # AutoGraph gives a function that it converts a prefix.
        is_step = frame.f_code.co_name in ("train_step", "tf__train_step")
        if is_step and isinstance(frame.f_locals.get("self"), keras.Model):
            return True
        frame = frame.f_back
    return False


def is_in_a_keras_loop() -> bool:
    """Say whether Keras itself is running some model on batches, rather than exporting it."""
    names = ["fit", "evaluate", "predict", "predict_on_batch", "test_on_batch"]
    return bool(_locals_of(names, None, unless="export"))


def _locals_of(methods: list[str], model: keras.Model | None, unless: str = "") -> dict[str, Any]:
    """Return the locals of the innermost call of these methods. A call of `unless` hides them."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != unless:
        # By name and module, because other tools replace `keras.Model.fit` with their wrappers.
        module = frame.f_globals.get("__name__", "")
        is_keras = frame.f_code.co_name in methods and module.startswith("keras.src.backend.")
        if is_keras and (model is None or frame.f_locals["self"] is model):
            return dict(frame.f_locals)
        frame = frame.f_back
    return {}


def validation_iterator(model: keras.Model) -> Any:
    """Return the source of the running fit's validation batches, once it has validated."""
    return model._eval_epoch_iterator


def resumed_epoch(model: keras.Model) -> int | None:
    """Return the epoch at which `BackupAndRestore` has told `fit` to go on."""
    return getattr(model, "_initial_epoch", None)


def moving_averages(optimizer: keras.Optimizer) -> list[tuple[keras.Variable, keras.Variable]]:
    """Return each variable that an optimizer with `use_ema` trains, with its average."""
    if not (averages := vars(optimizer).get("_model_variables_moving_average")):
        return []
    return [pair for pair in zip(optimizer._trainable_variables, averages) if pair[1] is not None]


def has_swapped(callback: keras.callbacks.SwapEMAWeights) -> bool:
    """Say whether the model holds the averaged weights now."""
    return callback._ema_weights_in_model


def metric_direction(metric: keras.Metric) -> str | None:
    """Return "up" or "down" for a metric that says which way is better."""
    return getattr(metric, "_direction", None)


def copy_direction(source: keras.Metric, target: keras.Metric) -> None:
    target._direction = metric_direction(source)


def outermost_caller(layer: keras.Layer) -> keras.Layer:
    """From inside a layer's `call`, return the model or layer whose call led to it."""
    return layer._get_call_context().entry_layer


def maker_of(tensor: keras.KerasTensor) -> tuple[keras.Operation, int]:
    """Return the operation that made a symbolic tensor, and which of its outputs that is."""
    return tensor._keras_history.operation, tensor._keras_history.tensor_index
