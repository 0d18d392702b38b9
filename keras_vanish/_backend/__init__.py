"""The only package that imports a backend or touches an undocumented Keras name.

`_tensorflow`, `_jax` and `_torch` each define the same few functions; `_jax` documents them.
"""

from typing import TYPE_CHECKING

import keras

from keras_vanish._backend import keras_internals, keras_version
from keras_vanish._backend.patching import intercepted, replaced
from keras_vanish._backend.updates import Update

if TYPE_CHECKING or keras.backend.backend() == "jax":
    from keras_vanish._backend import _jax as _active
elif keras.backend.backend() == "tensorflow":
    from keras_vanish._backend import _tensorflow as _active
elif keras.backend.backend() == "torch":
    from keras_vanish._backend import _torch as _active
else:
    raise ImportError(
        f"keras_vanish needs a backend that can train. Received: {keras.backend.backend()!r}. "
        "Set KERAS_BACKEND to 'tensorflow', 'jax' or 'torch'."
    )

# TensorFlow keeps int32 variables on the host, where a step compiled for a GPU cannot reach them.
COUNTER_DTYPE = "int64" if keras.backend.backend() == "tensorflow" else "int32"

# Whether a model's first step is slow, because it is traced and compiled.
TRACES = keras.backend.backend() != "torch"

Cell = _active.Cell
Savepoint = _active.Savepoint
Transaction = _active.Transaction
add_noise = _active.add_noise
apply_layers = _active.apply_layers
batches_in = _active.batches_in
bound_modules = _active.bound_modules
buffers = _active.buffers
compiled = _active.compiled
compiled_loops = _active.compiled_loops
compiled_once = _active.compiled_once
cond = _active.cond
gains_from_grouping = _active.gains_from_grouping
group_norms = _active.group_norms
host_view = _active.host_view
is_chief = _active.is_chief
layer_outputs = _active.layer_outputs
lighten = _active.lighten
make_train_function = _active.make_train_function
mask_dtype = _active.mask_dtype
observed_updates = _active.observed_updates
one_device = _active.one_device
outside_graphs = _active.outside_graphs
preserved_buffers = _active.preserved_buffers
preserved_generator = _active.preserved_generator
replay = _active.replay
replica_mean = _active.replica_mean
scope_of = _active.scope_of
shared_key = _active.shared_key
stateless_update = _active.stateless_update
take_rows = _active.take_rows
tapped = _active.tapped
trace_context = _active.trace_context
undoing_is_slow = _active.undoing_is_slow
value_and_grad = _active.value_and_grad
watch_global_randomness = _active.watch_global_randomness
whole_batch = _active.whole_batch
worker_mean = _active.worker_mean

__all__ = ["Update", "intercepted", "keras_internals", "keras_version", "replaced"]
