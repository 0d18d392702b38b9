"""What our callbacks share: a view of the running `fit`, and resuming with it."""

import math
from collections.abc import Callable
from typing import Any

import keras

from keras_vanish import _backend
from keras_vanish._backend import keras_internals
from keras_vanish.callbacks._backup import Backup


class FitCallback(keras.callbacks.Callback):
    """Subclasses implement `start`, which runs once `BackupAndRestore` has chosen the epoch."""

    # Lets Keras keep dispatching batch hooks in the background.
    async_safe = True

    def __init__(self) -> None:
        super().__init__()
        self._fit: dict[str, Any] = {}
        self._backup = Backup(None, "", writes=False)
        self._first_epoch: int | None = None
        self._batch_losses: dict[str, tuple[int, float]] = {}

    def on_train_begin(self, logs: dict | None = None) -> None:
        self._fit = keras_internals.fit_arguments(self.model)
        # Keeps a flag, not the data.
        self._fit["validates"] = self._fit.pop("validation_data", True) is not None
        self._first_epoch = None
        self._batch_losses = {}
        backups = self._siblings(keras.callbacks.BackupAndRestore)
        twins = self._siblings(type(self)) or [self]
        self._backup = Backup(
            backups[0].backup_dir if backups else None,
            f"{type(self).__name__}_{twins.index(self) if self in twins else 0}",
            writes=_backend.is_chief(self.model),
        )

    def on_epoch_begin(self, epoch: int, logs: dict | None = None) -> None:
        self._batch_losses = {}
        if self._first_epoch is None:
            self._first_epoch = epoch
            self.start(epoch)

    def start(self, epoch: int) -> None:
        """Prepare to train from `epoch`, and load the backup's earlier epochs."""

    def on_train_batch_end(self, batch: int, logs: dict | None = None) -> None:
        if logs and "loss" in logs:
            # Background dispatch may deliver batches out of order.
            seen = (batch, logs["loss"])
            self._batch_losses["first"] = min(self._batch_losses.get("first", seen), seen)
            self._batch_losses["last"] = max(self._batch_losses.get("last", seen), seen)

    def _batch_loss(self, which: str) -> float:
        """Return the running loss after this epoch's "first" or "last" batch."""
        return float(self._batch_losses.get(which, (0, math.nan))[1])

    def _siblings(self, kind: Any) -> list:
        running = self._fit["callbacks"].callbacks if "callbacks" in self._fit else []
        return [callback for callback in running if isinstance(callback, kind)]

    def _rearrange(self, arrange: Callable[[list], list]) -> None:
        """Change the callbacks of this one `fit`. The user's own list is not touched."""
        if self in self._siblings(type(self)):
            self._fit["callbacks"].callbacks = arrange(self._fit["callbacks"].callbacks)
