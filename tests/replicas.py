"""Train a builder's model on two replicas, and save the variances that each of them holds.

Usage: replicas.py FOLDER RANK. On torch each replica is a process; elsewhere RANK is 0.
"""

import os
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np

folder, rank = Path(sys.argv[1]), int(sys.argv[2])
backend, scope = os.environ.get("KERAS_BACKEND", "tensorflow"), nullcontext()
x, batch_size = np.load(folder / "x.npy"), 16
if backend == "tensorflow":
    import tensorflow as tf

    two = [tf.config.LogicalDeviceConfiguration()] * 2
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], two)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    scope = strategy.scope()
elif backend == "jax":
    import jax

    jax.config.update("jax_num_cpu_devices", 2)
else:
    import torch

    torch.distributed.init_process_group(
        "gloo", (folder / "group").as_uri(), world_size=2, rank=rank
    )
    x, batch_size = x[rank::2], batch_size // 2

import keras  # noqa: E402

import keras_vanish as kv  # noqa: E402

if backend == "jax":
    keras.distribution.set_distribution(keras.distribution.DataParallel())
with scope:
    model = kv.models.mlp(x.shape[1], 1, depth=1)
    model.compile("sgd", "mse")
model.fit(x, np.ones(len(x)), batch_size, shuffle=False, verbose=0)

variance = model.get_layer("standardise").adapt_variance.value
if backend == "tensorflow":
    copies = strategy.experimental_local_results(variance)
elif backend == "jax":
    copies = [shard.data for shard in variance.addressable_shards]
else:
    copies = [variance.detach()]
np.save(folder / f"variances_{rank}.npy", [np.asarray(each) for each in copies])
