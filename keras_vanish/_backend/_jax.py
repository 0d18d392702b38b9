"""The JAX backend. Its docstrings describe the functions of all three backends."""

import inspect
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
import keras
import numpy as np

from keras_vanish._backend import gaussian, keras_internals, norm_blocks
from keras_vanish._backend.patching import intercepted, replaced
from keras_vanish._backend.scan_gradient import LayerScan
from keras_vanish._backend.updates import Update

# Compiles a pure function of tensors.
compiled: Callable = jax.jit
# The same for one with long loops, and only operations that every compiler knows.
compiled_loops: Callable = jax.jit
# The same for a function that runs once, where that beats running it operation by operation.
compiled_once: Callable = jax.jit
# Restores the backend's global generator on exit. JAX has none.
preserved_generator = nullcontext
# Inside it, a model can be called without changing state that Keras does not know of.
preserved_buffers: Callable = nullcontext
# Inside it, operations on constants give values at once, even while a function is traced.
outside_graphs: Callable = jax.ensure_compile_time_eval
# Inside it, variables and losses know of no strategy, even within a strategy's scope.
one_device: Callable = nullcontext
# Reads a tensor as NumPy, with no copy on the CPU. Drop the result before the next step.
host_view: Callable = np.asarray


def on_cpu() -> bool:
    """Say whether training runs on the CPU, the only device sure to have fast float64."""
    return jax.default_backend() == "cpu"


def mask_dtype(dtype: str) -> str:
    """Return the type of mask by which a weight of `dtype` is multiplied fastest."""
    return "bool"


class Cell:
    """An array that the training step reads and writes, and that the model knows nothing of."""

    def __init__(self, value: np.ndarray) -> None:
        self.set(value)

    def set(self, value: np.ndarray) -> None:
        """Overwrite the array from outside the step."""
        distribution = keras.distribution.distribution()
        if distribution is None:
            self.value = jnp.array(value)
        else:
            layout = keras.distribution.TensorLayout([None] * value.ndim, distribution.device_mesh)
            self.value = jax.make_array_from_process_local_data(layout.backend_layout, value)

    def get(self) -> np.ndarray:
        """Copy the array out, from outside the step."""
        return np.array(self.value)

    def write(self, value: Any) -> None:
        """Overwrite the array inside the step."""
        self.value = value

    def push(self, row: Any, count: "Cell") -> None:
        """Inside the step, write row `count`, wrapping around, and add one to `count`."""
        index = jax.lax.rem(count.value, np.int32(len(self.value)))
        self.value = jax.lax.dynamic_update_index_in_dim(self.value, row, index, 0)
        count.value = count.value + 1


def make_train_function(model: keras.Model, step: Callable, cells: Callable) -> Callable:
    """Return a twin of `model.train_function` that runs `step`, which may use `cells()`."""
    held = cells()

    def step_with_cells(state: tuple, data: Any) -> tuple:
        outside = [cell.value for cell in held]
        _fill(held, state[0])
        try:
            logs, state = step(state[1:], data)
            # XLA works through the outputs in order. Norms taken last keep every gradient alive.
            return logs, ([cell.value for cell in held], *state)
        finally:
            _fill(held, outside)

    def make_twin(state: tuple) -> Callable:
        # In mid-fit the variables are empty, so their layout is read from the state.
        shardings = partial(jax.tree.map, lambda array: array.sharding, state)
        # In NNX mode Keras would take `train_step` from the model's class.
        ours = intercepted(model, "_make_function", lambda f, _, **kw: f(step_with_cells, **kw))
        with (
            replaced(model, "_get_state_sharding_spec", shardings),
            ours if keras.config.is_nnx_enabled() else nullcontext(),
        ):
            return keras_internals.train_function_for(model, step_with_cells)

    twin = None

    def train_function(state: tuple, iterator: Any) -> tuple:
        nonlocal twin
        state = ([cell.value for cell in held], *state)
        twin = twin or make_twin(state)
        logs, state = twin(state, iterator)
        _fill(held, state[0])
        return logs, state[1:]

    return train_function


def tapped(model: keras.Model, arguments: tuple) -> tuple[tuple, list]:
    """Return arguments for `train_function`, and a list that holds its data after the call."""
    state, iterator = arguments
    data: list = []

    def tap(item: Any) -> Any:
        data.append(item)
        return item

    return (state, map(tap, iterator)), data


def batches_in(model: keras.Model, data: list) -> list:
    """Return this worker's part of each batch in the data of one call."""
    data = jax.tree.map(_local_part, data)
    if model.steps_per_execution == 1 or not _stacks_batches():
        return data
    if isinstance(group := data[0], list):
        return list(group)
    leaves, structure = jax.tree.flatten(jax.device_get(group))
    return [jax.tree.unflatten(structure, parts) for parts in zip(*leaves)]


def replay(model: keras.Model, train_function: Callable, calls: list[list]) -> Any:
    """Outside `fit`'s own loop, train on the data of earlier calls. Return the last logs."""
    groups = (model.trainable_variables, model.non_trainable_variables)
    variables = (*groups, model.optimizer.variables, model.metrics_variables)
    state = tuple([variable.value for variable in group] for group in variables)
    try:
        for data in calls:
            logs, state = train_function(state, iter(data))
    finally:
        # Each call frees the arrays that it was given.
        for group, values in zip(variables, state):
            for variable, value in zip(group, values):
                variable.assign(value)
    return logs


def buffers(model: keras.Model) -> list:
    """Return state that Keras does not know of, as objects with `value` and `assign`."""
    return []


def undoing_is_slow(model: keras.Model) -> bool:
    """Say whether a `Journal` is the cheaper way to guard this model's steps."""
    return False


# Copies variables and puts them back. Only a backend on which undoing is slow has one.
Savepoint: Any = None


def _stacks_batches() -> bool:
    """Newer Keras stacks the batches of one call and scans them, with any remainder as a list."""
    return hasattr(inspect.getmodule(keras.Model.make_train_function), "_build_multi_step_scan")


def _local_part(array: Any) -> Any:
    is_local = not isinstance(array, jax.Array) or array.is_fully_addressable
    return array if is_local else array.addressable_data(0)


def _fill(cells: list[Cell], values: list) -> None:
    for cell, value in zip(cells, values):
        cell.value = value


def observed_updates(optimizer: keras.Optimizer, around: Callable) -> AbstractContextManager:
    """Run each of the optimizer's updates inside `with around(Update(...))`."""

    def apply(
        method: Callable, optimizer_variables: list, grads: list, trainable_variables: list
    ) -> Any:
        variables = keras_internals.optimized_variables(optimizer)
        scope = partial(keras.StatelessScope, list(zip(optimizer.variables, optimizer_variables)))
        update = Update(optimizer, list(grads), variables, scope)
        call = partial(method, optimizer_variables, grads, trainable_variables)
        with around(update):
            if update.only_if is None:
                return call()
            unchanged = (list(trainable_variables), list(optimizer_variables))
            return jax.lax.cond(update.only_if, lambda: tuple(map(list, call())), lambda: unchanged)

    return intercepted(optimizer, "stateless_apply", apply)


class Transaction:
    """One training step that can be undone.

    Attributes:
        can_hold_back: Whether `Update.only_if` works, which is cheaper than undoing an update.
        is_watching: Set it to False around assignments that need no undoing.

    Args:
        on_assignment: Is called with variables that the step changes, other than by an update.
    """

    def __init__(self, model: keras.Model, arguments: tuple, on_assignment: Callable) -> None:
        self.can_hold_back = not keras_internals.has_own(model, "train_step")
        self.is_watching = True
        self._model, self._arguments, self._on_assignment = model, arguments, on_assignment
        self._state, self._updated = arguments[0], ()

    def run(self, step: Callable) -> Any:
        if not self.can_hold_back:
            return self._call(step), self._state
        # Keras's step shows its loss only after the update, so the update is put off until then.
        optimizer = self._model.optimizer
        put_off: list[list] = []

        def later(_: Callable, state: list, grads: list, weights: list) -> tuple:
            put_off.extend((state, grads, weights))
            return weights, state

        with intercepted(optimizer, "stateless_apply", later):
            logs = self._call(step)
        weights, slots = self._updated = optimizer.stateless_apply(*put_off)
        return logs, (weights, self._state[1], slots, self._state[3])

    def _call(self, step: Callable) -> dict:
        logs, self._state = step(*self._arguments)
        for variable, _, _ in self._changed():
            self._on_assignment(variable)
        return logs

    def _changed(self) -> list[tuple]:
        found = zip(self._model.non_trainable_variables, self._arguments[0][1], self._state[1])
        return [(variable, old, new) for variable, old, new in found if new is not old]

    def keep(self, variables: list) -> None:
        """Name variables that the step is about to change behind Keras's back."""

    def changes(self, name: str) -> list[tuple[Any, Any]]:
        """Return the old and the new value of each non-trainable variable of this name."""
        return [(old, new) for variable, old, new in self._changed() if variable.name == name]

    def settle(self, result: Any, is_good: Any) -> Any:
        """Return what the step returned, and undo the step unless `is_good`."""
        logs, state = result
        news, structure = jax.tree.flatten(state)
        olds = jax.tree.leaves(self._arguments[0])
        # What a held-back update returned is right already.
        done = set(map(id, jax.tree.leaves(self._updated)))
        rows = [i for i, new in enumerate(news) if new is not olds[i] and id(new) not in done]
        # A `where` would be fused with the step, and change how it rounds.
        chosen = jax.lax.cond(
            is_good, lambda: [news[i] for i in rows], lambda: [olds[i] for i in rows]
        )
        for row, value in zip(rows, chosen):
            news[row] = value
        return logs, jax.tree.unflatten(structure, news)


def replica_mean(tensor: Any) -> Any:
    """Inside the step, return the mean over all replicas. Here a tensor is global already."""
    return tensor


def whole_batch(rows: Any) -> Any:
    """Inside the step, join the rows of all replicas. Here a tensor is global already."""
    return rows


def cond(condition: Any, if_true: Callable, if_false: Callable) -> Any:
    """As `keras.ops.cond`, which in eager JAX would compile both branches at every call."""
    if isinstance(condition, jax.core.Tracer):
        return keras.ops.cond(condition, if_true, if_false)
    return if_true() if condition else if_false()


def worker_mean(model: keras.Model, values: np.ndarray) -> np.ndarray:
    """Outside the step, return the mean over all workers, each of which must call this."""
    from jax.experimental import multihost_utils

    if keras.distribution.distribution() is None:
        return values
    return multihost_utils.process_allgather(values).reshape(-1, len(values)).mean(0)


def group_norms(grads: list, groups: list[np.ndarray], count: int, scale: Any, dtype: str) -> Any:
    """Return the L2 norms of `count` groups of the global gradient, divided by `scale`.

    Gradient i is cut into `len(groups[i])` equal parts along its first axis, and `groups[i]`
    names the group of each.
    """
    if not on_cpu():
        return norm_blocks.rescaled_norms(grads, groups, count, dtype) / scale
    with jax.enable_x64():
        sums, order = norm_blocks.sum_by_block(grads, groups, _stack, _sums_of_squares, 2**20)
        totals = jax.ops.segment_sum(jnp.concatenate(sums), order, count)
        return (jnp.sqrt(totals) / scale).astype(dtype)


def _stack(tensors: Sequence) -> Any:
    # XLA turns a plain concatenation into copies, but fuses `jnp.stack` into a slow loop.
    return jnp.concatenate(tensors) if tensors[0].ndim else jnp.stack(tensors)


def _sums_of_squares(block: Any, rows: int) -> Any:
    def sums(values: Any) -> Any:
        return jnp.square(values).sum(1).astype("float64")

    def checked() -> Any:
        matrix = block.reshape(rows, -1)
        quick = sums(matrix)

        def rescaled() -> Any:
            scales = norm_blocks.safe_scales(quick)
            return sums(matrix * scales[:, None]) / jnp.square(scales.astype("float64"))

        return jax.lax.cond(norm_blocks.is_safe(quick).all(), lambda: quick, rescaled)

    if block.size <= norm_blocks.LARGE or block.dtype != "float32":
        return sums(block.reshape(rows, -1).astype("float64"))
    # Out in the open, XLA shares the squares with Adam's, and so has to store them.
    always = (jax.lax.bitcast_convert_type(block.ravel()[0], "uint32") | 1) != 0
    return _unfused(always, checked, lambda: jnp.zeros(rows, "float64"))


def add_noise(grads: list, shapes: list[tuple], stddev: Any, key: Any, step: Any) -> list:
    """Add N(0, stddev^2) to the global gradient. `key`, two integers, and `step` fix the draw."""
    size, always = sum(map(math.prod, shapes)), step >= 0

    def draw() -> Any:
        words = (key.astype("uint32"), step.astype("uint32"))
        return stddev * gaussian.standard_normal(jnp, *words, size)

    noise = _unfused(always, draw, lambda: jnp.zeros(gaussian.shape_for(size), "float32"))
    noisy, offset = [], jnp.uint32(0)
    for grad in grads:
        grad, offset = _add_slice(always, grad, noise, offset)
        noisy.append(grad)
    return noisy


@jax.jit
def _add_slice(always: Any, grad: Any, noise: Any, offset: Any) -> tuple:
    # With the offset as data, gradients of one shape share one compiled kernel.
    def add() -> tuple:
        part = jax.lax.dynamic_slice(noise.ravel(), (offset,), (grad.size,))
        return grad + part.reshape(grad.shape).astype(grad.dtype), offset + grad.size

    # Because the unused branch returns `grad`, XLA adds in place.
    return _unfused(always, add, lambda: (grad, offset))


def _unfused(always: Any, compute: Callable, unused: Callable) -> Any:
    """Keep XLA from merging `compute` with other work. On the CPU only a conditional does that."""
    if on_cpu():
        return jax.lax.cond(always, compute, unused)
    return jax.lax.optimization_barrier(compute())


def apply_layers(step: Callable, x: Any, weights: tuple, recompute: bool, training: Any) -> Any:
    """Apply `x = step(x, *row)` for each row of the stacked `weights`, differentiably."""
    scan = LayerScan(step, jax.lax.scan, jax.vjp, recompute)

    @jax.custom_vjp
    def run(x: Any, weights: tuple) -> Any:
        return scan.forward(x, weights)[0]

    def forward(x: Any, weights: tuple) -> tuple:
        output, saved = scan.forward(x, weights)
        return output, (saved, weights)

    run.defvjp(forward, lambda kept, upstream: scan.backward(kept[0], kept[1], upstream))
    return run(x, weights)


def layer_outputs(step: Callable, x: Any, weights: tuple) -> Any:
    """Return the output of every step of `apply_layers`, stacked. No gradient flows."""
    return LayerScan(step, jax.lax.scan, jax.vjp, False).outputs(
        *jax.lax.stop_gradient((x, weights))
    )


def value_and_grad(function: Callable, weights: list) -> tuple[Any, list]:
    """For `loss, extras = function(weights)`, return `extras` and dense gradients of `loss`."""
    grads, extras = jax.grad(function, has_aux=True)(weights)
    return extras, grads


def stateless_update(
    optimizer: keras.Optimizer, state: list, grads: list, weights: list
) -> tuple[list, list]:
    """Return the new weights and optimizer state. May overwrite the optimizer's variables."""
    return optimizer.stateless_apply(state, grads, weights)


def take_rows(tensor: Any, rows: Any) -> Any:
    return tensor[rows]


def bound_modules(model: keras.Model, mapping: list[tuple]) -> AbstractContextManager:
    """Make layers that bypass `StatelessScope` use the values in its `mapping` too."""
    return nullcontext()


def trace_context() -> Any:
    """Return a token that differs inside a compiled loop, whose tensors cannot leave it."""
    return jax.extend.core.get_opaque_trace_state()


def gains_from_grouping(model: keras.Model) -> bool:
    """Say whether `steps_per_execution` would make this model's steps faster."""
    # On the CPU, a convolution inside a compiled loop is many times slower than outside one.
    convolves = any(hasattr(layer, "kernel_size") for layer in keras_internals.all_layers(model))
    is_plain = bool(model.jit_compile) and keras.distribution.distribution() is None
    return is_plain and _stacks_batches() and not convolves


def lighten(epoch_iterator: Any) -> None:
    """Make `fit` draw the same batches from small arrays at less cost, where that is possible."""


def scope_of(model: keras.Model) -> AbstractContextManager:
    """Inside it, variables can be made for the model."""
    return nullcontext()


def is_chief(model: keras.Model) -> bool:
    """Say whether this is the one worker that writes files."""
    return jax.process_index() == 0


def shared_key(words: list[int]) -> Any:
    """Return the start of a key that must be the same on every worker."""
    from jax.experimental import multihost_utils

    # Under a distribution, making any variable already waits for all workers. Without one, a
    # worker may be making an optimizer alone, and must not wait.
    if keras.distribution.distribution() is None:
        return words
    return multihost_utils.broadcast_one_to_all(np.array(words, "int32"))


def watch_global_randomness(note: Callable[[], None]) -> AbstractContextManager:
    """Call `note` when an operation is traced that takes the backend's global seed with it."""
    return nullcontext()
