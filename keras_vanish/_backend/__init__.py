"""The only package that imports a backend or touches an undocumented Keras name.

`_tensorflow`, `_jax` and `_torch` each define the same few functions; `_jax` documents them.
"""

from typing import TYPE_CHECKING

import keras

from keras_vanish._backend import keras_internals
from keras_vanish._backend.patching import intercepted, replaced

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

Cell = _active.Cell
add_noise = _active.add_noise
apply_layers = _active.apply_layers
compiled = _active.compiled
compiled_once = _active.compiled_once
from_chief = _active.from_chief
group_norms = _active.group_norms
host_view = _active.host_view
is_chief = _active.is_chief
layer_outputs = _active.layer_outputs
make_train_function = _active.make_train_function
mask_dtype = _active.mask_dtype
observed_updates = _active.observed_updates
preserved_generator = _active.preserved_generator
stateless_update = _active.stateless_update
trace_context = _active.trace_context
value_and_grad = _active.value_and_grad

__all__ = ["intercepted", "keras_internals", "replaced"]
