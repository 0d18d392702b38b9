"""Callback state, kept inside `BackupAndRestore`'s folder so that it lives and dies with it."""

import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np


class Backup:
    """Named `.npz` files for one callback. Without a folder, it stores nothing."""

    def __init__(self, backup_dir: Any = None, owner: str = "", writes: bool = False) -> None:
        self._folder = None if backup_dir is None else Path(backup_dir, "keras_vanish_v1", owner)
        self._writes = writes

    def save(self, name: str, arrays: dict[str, Any]) -> None:
        if self._folder and self._writes:
            self._folder.mkdir(parents=True, exist_ok=True)
            # A kill in mid-write must not leave half a file under the real name.
            np.savez(self._folder / "partial.npz", **arrays)
            os.replace(self._folder / "partial.npz", self._folder / f"{name}.npz")

    def load_arrays(self, name: str) -> dict[str, np.ndarray]:
        """Return what was saved under `name`, or an empty dict."""
        if not self._folder or not (path := self._folder / f"{name}.npz").exists():
            return {}
        try:
            with open(path, "rb") as stream, np.load(stream) as file:
                return dict(file)
        except Exception as error:  # A damaged archive can fail in a dozen ways.
            message = f"{path} is damaged ({error!r}), so training resumes without what it held."
            warnings.warn(message, stacklevel=2)
            return {}

    def load(self, name: str) -> dict[str, Any]:
        """Return the same, with scalars as Python numbers."""
        return {key: a if a.ndim else a.item() for key, a in self.load_arrays(name).items()}

    def load_epochs(self, before: int) -> list[dict[str, Any]]:
        """Return what was saved as "epoch_0", "epoch_1" and so on."""
        return [found for epoch in range(before) if (found := self.load(f"epoch_{epoch}"))]

    def remove(self, name: str) -> None:
        if self._folder and self._writes:
            (self._folder / f"{name}.npz").unlink(missing_ok=True)
