"""Callback state, kept inside `BackupAndRestore`'s folder so that it lives and dies with it."""

import os
from pathlib import Path
from typing import Any

import numpy as np


class Backup:
    """Named `.npz` files for one callback. Without a local folder, it stores nothing."""

    def __init__(self, backup_dir: str | os.PathLike | None, owner: str, writes: bool) -> None:
        is_local = backup_dir is not None and "://" not in str(backup_dir)
        self._folder = Path(str(backup_dir), "keras_vanish_v1", owner) if is_local else None
        self._writes = writes

    def save(self, name: str, arrays: dict[str, Any]) -> None:
        if self._folder and self._writes:
            self._folder.mkdir(parents=True, exist_ok=True)
            # A kill in mid-write must not leave half a file under the real name.
            np.savez(self._folder / "partial.npz", **arrays)
            os.replace(self._folder / "partial.npz", self._folder / f"{name}.npz")

    def load(self, name: str) -> dict[str, Any]:
        """Return what was saved under `name`, or an empty dict."""
        if not self._folder or not (self._folder / f"{name}.npz").exists():
            return {}
        with np.load(self._folder / f"{name}.npz") as file:
            return {key: value if value.ndim else value.item() for key, value in file.items()}

    def load_epochs(self, before: int) -> list[dict[str, Any]]:
        """Return what was saved as "epoch_0", "epoch_1" and so on."""
        return [found for epoch in range(before) if (found := self.load(f"epoch_{epoch}"))]

    def remove(self, name: str) -> None:
        if self._folder and self._writes:
            (self._folder / f"{name}.npz").unlink(missing_ok=True)
