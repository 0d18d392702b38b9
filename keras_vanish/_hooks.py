"""Which hooks a Keras callback has of its own."""

from collections.abc import Iterable

import keras

_BASE = keras.callbacks.Callback
OF_BATCHES = tuple(name for name in vars(_BASE) if name.startswith("on_") and "batch" in name)
BEFORE_STEP = ("on_batch_begin", "on_train_batch_begin")
AFTER_STEP = ("on_batch_end", "on_train_batch_end")


def has_any(callback: keras.callbacks.Callback, hooks: Iterable[str]) -> bool:
    """The answer may change during a fit: tqdm sets a batch hook when an epoch begins."""
    return any(
        getattr(getattr(callback, hook), "__func__", None) is not getattr(_BASE, hook)
        for hook in hooks
    )
