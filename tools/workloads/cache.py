"""The cache of captured workloads. It holds those without weights, and is read without torch.

A workload is kept only if its key is complete: if nothing that the key lacks could change it.
"""

import hashlib
import json
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

from npucc.tools.run.cache import codec, process, store
from npucc.tools.run.options import ModelOptions, Options, Training
from npucc.tools.run.plugins.loading import Source
from npucc.tools.run.system import degrees_for
from npucc.tools.run.workload import Workload
from npucc.tools.workloads.paging import Paging
from npucc.tools.workloads.spec import ModelKind, hub_source, kind_of_model
from npucc.tools.workloads.stored import storable

_LIBRARIES = ("torch", "transformers")

Stamp = tuple[str, int, int]  # a file, its size, and when it was changed


def cached(
    spec: str,
    options: Options,
    capture: Callable[[], Workload],
    is_usable: Callable[[Workload], bool] = lambda _: True,
    paging: Paging | None = None,
) -> Workload:
    """Give the workload that `capture` makes of MODEL, from the cache if it is there."""
    if kind_of_model(spec) is ModelKind.FUNCTION:
        process.note_users_code()
    may_keep = options.cache and not options.weights and process.is_pristine()
    may_keep &= all(isinstance(each, Source) for each in options.plugin)  # others have no hash
    key = _key(spec, options, paging) if may_keep else None
    if key and (workload := _read(key)) and is_usable(workload):
        return replace(workload, options=replace(options, **_of_capture(workload.options)))
    workload = capture()
    if key and key == _key(spec, options, paging):  # its files may have changed meanwhile
        data = codec.encode((storable(workload.tuned(plugin=())), tuple(_library_stamps())))
        store.write("workloads", key, data)
        return replace(workload, digest=hashlib.sha256(data).hexdigest())
    return workload


def _of_capture(options: Options) -> dict[str, Any]:
    """Give the options of models and of training, but those that only a layout heeds."""
    items = options.of(ModelOptions, Training).items()
    return {k: v for k, v in items if k not in ("bucket_size", "recompute", "keep", "offload")}


def _read(key: str) -> Workload | None:
    match codec.decode_or_none(data := store.read("workloads", key)):
        case (Workload() as workload, tuple(stamps)) if all(s == _stamp(s[0]) for s in stamps):
            return replace(workload, digest=hashlib.sha256(data or b"").hexdigest())
    return None


def _key(spec: str, options: Options, paging: Paging | None = None) -> str | None:
    """Give None if some part of the key cannot be had. Capturing will then say what is wrong."""
    kind = kind_of_model(spec)
    try:
        contents = [(path.name, _file_digest(path)) for path in _files_of(spec, kind)]
        libraries = ("numpy", *_LIBRARIES[: 1 + (kind is ModelKind.HUB)])
        versions = [sys.version, *map(metadata.version, libraries)]
    except Exception:  # the hub's client has many errors of its own
        return None
    chips = (
        options.has_links
        and not options.train
        and (degrees_for(options)["tp"], not options.parallel)
    )
    return store.key_of(
        spec,
        contents,
        versions,
        sys.prefix,
        _of_capture(options),
        chips,
        options.micro_batches or 1,
        options.prefers_step,
        repr(paging),
    )


def _files_of(spec: str, kind: ModelKind) -> list[Path]:
    """List the files that a model without weights is made from."""
    if kind in (ModelKind.EXPORTED, ModelKind.LAYER_TABLE):
        return [Path(spec.strip()).expanduser()]
    if kind is not ModelKind.HUB:
        return []
    if os.path.isdir(source := hub_source(spec)):
        return sorted(Path(source).glob("*config*.json"))
    from huggingface_hub import hf_hub_download

    config = Path(hf_hub_download(source, "config.json"))  # of the revision that is now current
    others = json.loads(config.read_bytes()).get("configuration_files", ())
    return [config, *(Path(hf_hub_download(source, name)) for name in others)]


def _file_digest(path: Path) -> str:
    if not path.is_file():  # reading a pipe would leave the loader nothing
        raise FileNotFoundError(path)
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _library_stamps() -> Iterator[Stamp]:
    """Stamp each library file that a capture may have run. People edit them in place."""
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in _LIBRARIES:
            path = getattr(module, "__dict__", {}).get("__file__")
            if isinstance(path, str) and (stamp := _stamp(path)):
                yield stamp


def _stamp(path: str) -> Stamp | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return path, status.st_size, status.st_mtime_ns
