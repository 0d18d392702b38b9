"""The TensorFlow backend. `_jax` documents these functions."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import islice
from types import SimpleNamespace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_vanish._backend import gaussian, keras_internals, norm_blocks, stateful
from keras_vanish._backend.patching import intercepted, replaced
from keras_vanish._backend.scan_gradient import LayerScan

# Below this many entries, a call into XLA costs more than it saves.
_XLA_ENTRIES = 100_000

# Up to this many weights, copying them beats making every update wait for the last gradient.
_CHEAP_TO_COPY = 2**20

# XLA cannot compile for Apple's GPUs.
_HAS_XLA = sys.platform != "darwin" or not tf.config.list_physical_devices("GPU")

_xla = partial(tf.function, jit_compile=_HAS_XLA, autograph=False)
compiled = partial(tf.function, autograph=False)
compiled_loops = _xla
compiled_once = stateful.eager
mask_dtype = stateful.mask_dtype
outside_graphs = tf.init_scope
preserved_buffers = preserved_generator = nullcontext
stateless_update = stateful.stateless_update
take_rows = tf.gather
trace_context = tf.compat.v1.get_default_graph


def on_cpu() -> bool:
    return all(device.device_type == "CPU" for device in tf.config.list_logical_devices())


def host_view(tensor: Any) -> np.ndarray:
    return np.asarray(tf.convert_to_tensor(tensor))


class Cell:
    def __init__(self, value: np.ndarray) -> None:
        # Each replica keeps its own copy, so writes need no communication.
        with tf.init_scope():
            self.value = tf.Variable(
                value,
                trainable=False,
                synchronization=tf.VariableSynchronization.ON_READ,
                aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA,
            )

    def _copies(self) -> tuple:
        return tf.distribute.get_strategy().experimental_local_results(self.value)

    def set(self, value: np.ndarray) -> None:
        for copy in self._copies():
            copy.assign(value)

    def get(self) -> np.ndarray:
        return self._copies()[0].numpy()

    def write(self, value: Any) -> None:
        self.value.assign(value)

    def push(self, row: Any, count: "Cell") -> None:
        index = (count.value.assign_add(1) - 1) % self.value.shape[0]
        tf.raw_ops.ResourceScatterUpdate(resource=self.value.handle, indices=index, updates=row)


def _run_if(condition: Any, action: Callable) -> None:
    def run() -> None:
        action()

    tf.cond(condition, run, lambda: None)


observed_updates = partial(stateful.observed_updates, _run_if)


class Transaction(stateful.Transaction):
    def __init__(self, model: keras.Model, arguments: tuple, on_assignment: Callable) -> None:
        super().__init__(model, arguments, on_assignment)
        # Replicas meet inside an update, which a conditional does not allow.
        self.can_hold_back &= model.distribute_strategy.num_replicas_in_sync == 1
        size = sum(math.prod(weight.shape) for weight in model.trainable_weights)
        self.can_hold_back &= size > _CHEAP_TO_COPY or not model.built
        # A copy that was made inside a loop or a conditional could not leave it.
        self._outermost = nullcontext if tf.executing_eagerly() else trace_context().as_default

    def _storage(self, variable: Any) -> Any:
        value = keras_internals.stored_value(variable)
        is_shared = isinstance(value, tf.distribute.DistributedValues)
        return value._get_on_device_or_primary() if is_shared else value

    def _copy(self, variable: Any) -> Any:
        with self._outermost():
            return self._storage(variable).read_value()

    def settle(self, result: Any, is_good: Any) -> Any:
        def undo() -> None:
            for variable, old in self._old.values():
                self._storage(variable).assign(old)

        _run_if(~is_good, undo)
        return result


def replica_mean(tensor: Any) -> Any:
    replicas = tf.distribute.get_replica_context()
    return replicas.all_reduce("MEAN", tensor) if replicas.num_replicas_in_sync > 1 else tensor


def whole_batch(rows: Any) -> Any:
    replicas = tf.distribute.get_replica_context()
    return replicas.all_gather(rows, 0) if replicas and replicas.num_replicas_in_sync > 1 else rows


def cond(condition: Any, if_true: Callable, if_false: Callable) -> Any:
    return keras.ops.cond(condition, if_true, if_false)


def worker_mean(model: keras.Model, values: np.ndarray) -> np.ndarray:
    strategy = model.distribute_strategy
    return strategy.reduce("MEAN", strategy.run(lambda: tf.constant(values)), None).numpy()


def _replicas(strategy: tf.distribute.Strategy) -> int:
    if isinstance(strategy, tf.distribute.ParameterServerStrategy):
        raise ValueError(
            "keras_vanish needs synchronous training. Received: ParameterServerStrategy, whose "
            "workers would repeat each other's noise and see no global gradient. Use "
            "MirroredStrategy."
        )
    return strategy.num_replicas_in_sync


def make_train_function(model: keras.Model, step: Callable, cells: Callable) -> Callable:
    if _replicas(model.distribute_strategy) > 1:
        # A strategy's variables cannot be made by one replica alone.
        with scope_of(model):
            cells()
    twin = keras_internals.train_function_for(model, step)
    if model.steps_per_execution > 1:
        return twin
    # Keras takes three operations to fetch a batch. Taking one pays for what the hooks cost.
    return lambda iterator: twin([next(iterator)])


def tapped(model: keras.Model, arguments: tuple) -> tuple[tuple, list]:
    data = list(islice(arguments[0], model.steps_per_execution))
    if not data:
        raise StopIteration  # As `train_function` does at the end of the data.
    return (iter(data),), data


def batches_in(model: keras.Model, data: list) -> list:
    return [model.distribute_strategy.experimental_local_results(batch)[0] for batch in data]


def replay(model: keras.Model, train_function: Callable, calls: list[list]) -> Any:
    for data in calls:
        logs = train_function(iter(data))
    return logs


def buffers(model: keras.Model) -> list:
    return []


def undoing_is_slow(model: keras.Model) -> bool:
    is_graph = not (model.run_eagerly or model.jit_compile or tf.config.functions_run_eagerly())
    is_single = model.steps_per_execution == model.distribute_strategy.num_replicas_in_sync == 1
    return is_graph and is_single and on_cpu()


class Savepoint:
    def __init__(self, variables: list) -> None:
        self._variables = [variable.value for variable in variables]
        self._values: list = []

    def save(self) -> None:
        # A read shares the variable's memory until that is next written.
        self._values = [
            tf.raw_ops.ReadVariableOp(resource=v.handle, dtype=v.dtype) for v in self._variables
        ]

    def restore(self) -> None:
        for variable, value in zip(self._variables, self._values):
            variable.assign(value)

    def drop(self) -> None:
        self._values = []


def group_norms(grads: list, groups: list[np.ndarray], count: int, scale: Any, dtype: str) -> Any:
    replicas = tf.distribute.get_replica_context()
    if replicas.num_replicas_in_sync > 1:
        grads = replicas.all_reduce("SUM", grads)
    grads = [_merged_rows(g) if isinstance(g, tf.IndexedSlices) else g for g in grads]
    if not on_cpu():
        return norm_blocks.rescaled_norms(grads, groups, count, dtype) / tf.cast(scale, dtype)
    # Larger blocks leave the cache, and are split among threads at a loss.
    sums, order = norm_blocks.sum_by_block(grads, groups, tf.stack, _sums_of_squares, 2**14)
    totals = tf.math.unsorted_segment_sum(tf.concat(sums, 0), order, count)
    return tf.cast(tf.sqrt(totals) / tf.cast(scale, "float64"), dtype)


def _merged_rows(grad: tf.IndexedSlices) -> Any:
    rows, where = tf.unique(grad.indices)
    return tf.math.unsorted_segment_sum(grad.values, where, tf.size(rows))


def _sums_of_squares(block: Any, rows: int) -> Any:
    size = block.shape.num_elements() or math.inf
    if rows > 1 and size >= _XLA_ENTRIES:
        return _fused_exact_sums(block, rows)
    if rows > 1 or size <= norm_blocks.LARGE or block.dtype != "float32":
        return _exact_sums(block, rows)
    return _checked_sum(block)


# A conditional is slow to trace, so one trace serves every shape.
@tf.function(input_signature=[tf.TensorSpec(None, "float32")], autograph=False)
def _checked_sum(block: Any) -> Any:
    quick = 2 * tf.nn.l2_loss(block)

    def rescaled() -> Any:
        scale = norm_blocks.safe_scales(quick)
        return tf.cast(2 * tf.nn.l2_loss(block * scale), "float64") / tf.cast(scale, "float64") ** 2

    return tf.cond(norm_blocks.is_safe(quick), lambda: tf.cast(quick, "float64"), rescaled)[None]


def _exact_sums(block: Any, rows: int) -> Any:
    if rows == 1:
        return 2 * tf.nn.l2_loss(tf.cast(block, "float64"))[None]
    axes = list(range(1, len(block.shape)))
    return tf.square(tf.math.reduce_euclidean_norm(tf.cast(block, "float64"), axes))


_fused_exact_sums = _xla(_exact_sums)
_NUMPY_LIKE = SimpleNamespace(
    arange=tf.range,
    astype=tf.cast,
    left_shift=tf.bitwise.left_shift,
    log=tf.math.log,
    right_shift=tf.bitwise.right_shift,
    sqrt=tf.sqrt,
)


@_xla
def _fused_noise(stddev: Any, key: Any, step: Any, size: int) -> Any:
    key, step = tf.cast(key, "uint32"), tf.cast(step, "uint32")
    return stddev * gaussian.standard_normal(_NUMPY_LIKE, key, step, size)


def add_noise(grads: list, shapes: list[tuple], stddev: Any, key: Any, step: Any) -> list:
    # Replicas draw the same noise and their gradients are then summed.
    stddev = stddev / _replicas(tf.distribute.get_strategy())
    sizes = [math.prod(shape) for shape in shapes]
    if _HAS_XLA and sum(sizes) >= _XLA_ENTRIES:
        noise = tf.reshape(_fused_noise(stddev, key, step, sum(sizes)), [-1])
    else:
        seed = tf.stack([key[0] + key[1] * 2**32, tf.cast(step, "int64")])
        noise = tf.random.stateless_normal([sum(sizes)], seed, stddev=stddev)
    return [
        _add(tf.cast(tf.reshape(part, shape), grad.dtype), grad)
        for grad, shape, part in zip(grads, shapes, tf.split(noise, [*sizes, -1]))
    ]


def _add(dense: Any, grad: Any) -> Any:
    if isinstance(grad, tf.IndexedSlices):
        return tf.tensor_scatter_nd_add(dense, grad.indices[:, None], grad.values)
    return grad + dense


def apply_layers(step: Callable, x: Any, weights: tuple, recompute: bool, training: Any) -> Any:
    if not (training or tf.executing_eagerly() or keras_internals.is_in_a_keras_loop()):
        return _portable_loop(step, x, weights)
    # Keras leaves XLA off on the CPU, where a plain while loop slows down with depth. Tensor
    # lists cannot leave XLA, so the two passes are compiled apart and joined by hand.
    scan = LayerScan(step, _scan, _vjp, recompute)

    @tf.custom_gradient
    def run(x: Any, *weights: Any) -> tuple:
        def gradient(upstream: Any) -> tuple:
            downstream, grads = _backward(scan, saved, weights, tf.convert_to_tensor(upstream))
            return downstream, *grads

        output, saved = _forward(scan, x, weights)
        return output, gradient

    return run(x, *weights)


def _portable_loop(step: Callable, x: Any, weights: tuple) -> Any:
    """For a graph that may be exported: converters cannot look inside a call to XLA."""
    length = weights[0].shape[0]

    def body(index: Any, x: Any) -> tuple:
        output = step(x, *(tf.gather(weight, index) for weight in weights))
        return index + 1, tf.ensure_shape(output, x.shape)

    return tf.while_loop(lambda index, _: index < length, body, (0, x), maximum_iterations=length)[
        1
    ]


def layer_outputs(step: Callable, x: Any, weights: tuple) -> Any:
    arguments = tf.nest.map_structure(tf.stop_gradient, (x, weights))
    return _outputs(LayerScan(step, _scan, _vjp, False), *arguments)


_outputs = _xla(lambda scan, *args: scan.outputs(*args))
_forward = _xla(lambda scan, *args: scan.forward(*args))
_backward = _xla(lambda scan, *args: scan.backward(*args))


def _scan(step: Callable, carry: Any, rows: tuple, reverse: bool = False) -> tuple:
    """`keras.ops.scan` needs outputs shaped like the carry, which ours are not."""
    length = rows[0].shape[0]
    _, first = step(carry, tuple(row[0] for row in rows))

    def body(index: Any, carry: Any, arrays: list) -> tuple:
        at = length - 1 - index if reverse else index
        result, outputs = step(carry, tuple(row[at] for row in rows))
        arrays = [array.write(at, value) for array, value in zip(arrays, tf.nest.flatten(outputs))]
        return index + 1, tf.ensure_shape(result, carry.shape), arrays

    arrays = [
        tf.TensorArray(t.dtype, length, element_shape=t.shape) for t in tf.nest.flatten(first)
    ]
    _, carry, arrays = tf.while_loop(
        lambda index, *_: index < length, body, (0, carry, arrays), maximum_iterations=length
    )
    return carry, tf.nest.pack_sequence_as(first, [array.stack() for array in arrays])


def _vjp(function: Callable, *args: Any) -> tuple:
    with tf.GradientTape() as tape:
        tape.watch(args)
        output = function(*args)
    return output, lambda upstream: tape.gradient(output, args, upstream)


def value_and_grad(function: Callable, weights: list) -> tuple[Any, list]:
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(weights)
        loss, extras = function(weights)
    grads = tape.gradient(loss, weights, unconnected_gradients="zero")
    return extras, [
        tf.ensure_shape(tf.convert_to_tensor(g), w.shape) for g, w in zip(grads, weights)
    ]


def bound_modules(model: keras.Model, mapping: list[tuple]) -> AbstractContextManager:
    return nullcontext()


@contextmanager
def one_device() -> Iterator[None]:
    # A scope has no public way out but its end.
    local = tf.compat.v1.get_default_graph()._thread_local
    with (
        replaced(local, "_distribution_strategy_stack", []),
        replaced(local, "_variable_creator_stack", []),
    ):
        yield


def gains_from_grouping(model: keras.Model) -> bool:
    return model.distribute_strategy.num_replicas_in_sync == 1


def lighten(epoch_iterator: Any) -> None:
    # Keras's pipeline for arrays takes 10 ms to start, four times in each validated epoch.
    dataset, adapter = epoch_iterator._distributed_dataset, epoch_iterator.data_adapter
    specs = tf.nest.flatten(dataset.element_spec)
    is_dense = isinstance(dataset, tf.data.Dataset) and all(type(s) is tf.TensorSpec for s in specs)
    # Only the adapter for arrays has both. Before it counted epochs, it shuffled from the global
    # seed, which a pass here would advance.
    if not (is_dense and hasattr(adapter, "_inputs") and hasattr(adapter, "_epoch")):
        return

    def one_pass() -> Any:
        return tf.nest.map_structure(lambda *parts: tf.concat(parts, 0), *dataset)

    rows = one_pass()
    if adapter._shuffle == "batch":
        return
    if adapter._shuffle:
        with replaced(adapter, "_epoch", adapter._epoch + 1):
            pairs = zip(tf.nest.flatten(rows), tf.nest.flatten(one_pass()))
        if not all(np.array_equal(first, second) for first, second in pairs):
            return
    light = tf.data.Dataset.from_tensor_slices(rows)
    light = light.batch(adapter.batch_size, drop_remainder=not adapter.has_partial_batch)
    options = tf.data.Options()
    options.autotune.enabled = options.experimental_optimization.apply_default_optimizations = False
    epoch_iterator._distributed_dataset = light.with_options(options)


def scope_of(model: keras.Model) -> AbstractContextManager:
    return model.distribute_strategy.scope()


def is_chief(model: keras.Model) -> bool:
    strategy = model.distribute_strategy
    return strategy.cluster_resolver is None or strategy.extended.should_checkpoint


def shared_key(words: list[int]) -> Any:
    # A strategy broadcasts the initial value of each variable itself.
    return words


def watch_global_randomness(note: Callable[[], None]) -> AbstractContextManager:
    def get_seed(method: Callable, seed: Any) -> Any:
        note()
        return method(seed)

    return intercepted(sys.modules[tf.compat.v1.get_seed.__module__], "get_seed", get_seed)
