"""The state of a run after an epoch, as one `.npz` file in a folder of them."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from npucc import files
from npucc.errors import Error
from npucc.tools.run import archives

FORMAT_VERSION = 1
_STATE = "state."


@dataclass(frozen=True)
class Checkpoint:
    epochs: int  # that are done
    settings: Mapping[str, Any]  # those flags without which the state means nothing
    state: Mapping[str, np.ndarray]

    def array(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        array = self.state.get(name)
        if array is None or array.shape != shape or array.dtype.kind not in "if":
            raise Error(
                f"The checkpoint of epoch {self.epochs} has no '{name}' of the shape "
                f"{list(shape)}. Remove it, to go on from the one before."
            )
        return array

    def save(self, folder: Path) -> Path:
        path = folder / f"epoch_{self.epochs:05}.npz"
        arrays = {
            "format_version": np.array(FORMAT_VERSION),
            "epochs": np.array(self.epochs),
            "settings": np.array(json.dumps(self.settings)),
        }
        archives.write_arrays(path, arrays | {_STATE + name: a for name, a in self.state.items()})
        return path


def prepare_folder(folder: Path) -> None:
    with files.os_errors("make the folder", folder):
        folder.mkdir(parents=True, exist_ok=True)
    files.check_writable(folder / "epoch_.npz")


def latest_in(folder: Path) -> Path | None:
    found = (re.fullmatch(r"epoch_(\d+)\.npz", path.name) for path in folder.glob("*.npz"))
    last = max(filter(None, found), key=lambda match: int(match[1]), default=None)
    return folder / last[0] if last else None


def read_checkpoint(path: Path, settings: Mapping[str, Any]) -> Checkpoint:
    """Read a checkpoint, and refuse it unless it was saved with these settings."""
    arrays = archives.open_arrays(path)
    archives.require_version(path, arrays, FORMAT_VERSION, "a checkpoint")
    try:
        epochs, saved = int(arrays["epochs"].item()), dict(json.loads(arrays["settings"].item()))
    except (KeyError, TypeError, ValueError) as error:
        raise Error(f"{path} is not a checkpoint: it lacks its epochs or settings.") from error
    for name, value in json.loads(json.dumps(settings)).items():
        if saved.get(name) != value:
            raise Error(
                f"{path} was saved with {name}={saved.get(name)}, and this run has {name}={value}. "
                "Give the same flags and data, or another --checkpoint_path."
            )
    state = {n.removeprefix(_STATE): a for n, a in arrays.items() if n.startswith(_STATE)}
    return Checkpoint(epochs, saved, state)
