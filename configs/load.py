"""Loading a config: a preset or file, what it extends, and overrides on top."""

import os
from collections.abc import Iterable, Mapping
from functools import reduce
from pathlib import Path
from typing import Any

import yaml

from npucc.configs.costs import FOLLOWERS
from npucc.configs.documents import Document, KeyPath, dotted, merge_into, parse_yaml, read_yaml
from npucc.configs.dram import Dram, device_document, device_names
from npucc.configs.dram_standard import own_standard
from npucc.configs.fitted import drop_changed
from npucc.configs.scalesim import read_cfg
from npucc.configs.schema import Config
from npucc.configs.units import Section
from npucc.configs.validation import canonical_key, normalise_keys, validate
from npucc.errors import Error, suggestion
from npucc.files import PathLike

DEFAULT_PRESET = "tpuv3-core"
ConfigSource = PathLike | Mapping[str, Any] | Config

_PRESETS = Path(__file__).with_name("presets")
_NOT_INHERITED = ("name", "description")
_MAX_EXTENDS = 64


def preset_names() -> list[str]:
    """List the built-in configs."""
    return sorted(path.stem for path in _PRESETS.glob("*.yaml"))


def load_config(
    source: ConfigSource = DEFAULT_PRESET, overrides: Mapping[str, object] | None = None
) -> Config:
    """Load a preset, a YAML or `.cfg` file or plain data, and apply `overrides` by dotted key."""
    if isinstance(source, Config):
        if not overrides:
            return source
        source = source.to_dict(derived=False)
    if isinstance(source, Mapping):
        layers = _layers(Document(source, "config"), Path(), ())
    elif isinstance(source, str | os.PathLike):
        layers = _file_layers(_locate(source, Path(), ""), ())
    else:
        raise Error(f"A config is a preset's name, a file or a dict, not {type(source).__name__}.")
    origin = layers[-1].source
    if overrides is not None:
        layers.append(_override_layer(overrides))
    return _resolve(layers, f"{origin} with --set" if overrides else origin)


def load_dram(name: str, overrides: Mapping[str, object]) -> Dram:
    """Load a DRAM device, or the DRAM of a preset or config file. Overrides start with `dram.`."""
    if others := [key for key in overrides if not key.startswith("dram.")]:
        raise Error(f"--set {others[0]} has no effect on DRAM alone. Use keys like dram.channels.")
    known, key = [*device_names(), *preset_names()], name.strip().lower()
    if key in device_names():
        chip = load_config().to_dict(derived=False) | {"dram": device_document(key).data}
        return load_config(chip, overrides).dram
    if key not in known and not os.path.exists(os.path.expanduser(name)):
        raise Error(
            f"'{name}' is no DRAM device, preset or file.{suggestion(key, known)} "
            f"Devices: {', '.join(device_names())}."
        )
    return load_config(name, overrides).dram


def dump_config(config: Config) -> str:
    """Write YAML that loads to an equal config."""
    given, parts = config.to_dict(derived=False), []
    for key, value in config.to_dict().items():
        if value != given[key]:
            parts.append(
                "# Written out, these are fixed. Delete one to have it follow the design.\n"
            )
        parts.append(yaml.safe_dump({key: value}, sort_keys=False, allow_unicode=True, width=100))
    return "".join(parts)


def parse_overrides(settings: Iterable[str]) -> dict[str, str]:
    """Read the values of repeated `--set KEY=VALUE` options. The last one for a key holds."""
    overrides = {}
    for setting in settings:
        key, equals, value = setting.partition("=")
        if not equals or not key.strip() or not value.strip():
            raise Error(f"--set {setting}: expected KEY=VALUE, such as array.rows=64.")
        overrides[canonical_key(key)] = value.strip()
    return overrides


def _locate(source: PathLike, folder: Path, prefix: str) -> Path:
    """Find the file of a preset, or of a path relative to `folder`. A preset's name wins."""
    if isinstance(source, str) and source.strip().lower() in preset_names():
        return _PRESETS / f"{source.strip().lower()}.yaml"
    path = folder / os.path.expanduser(source)
    if os.path.exists(path) and os.fspath(source):
        return path
    if path.suffix or os.sep in os.fspath(source):
        raise Error(f"{prefix}The config file {path} does not exist.")
    raise Error(
        f"{prefix}'{source}' is neither a preset nor a file."
        f"{suggestion(os.fspath(source), preset_names())} Presets: {', '.join(preset_names())}."
    )


def _file_layers(path: Path, extended_by: tuple[Path, ...]) -> list[Document]:
    if path.resolve() in map(Path.resolve, extended_by):
        circle = " -> ".join(map(str, (*extended_by, path)))
        raise Error(f"'extends' goes round in a circle: {circle}. Remove one of them.")
    if len(extended_by) > _MAX_EXTENDS:
        raise Error(f"{extended_by[0]}: 'extends' goes through more than {_MAX_EXTENDS} files.")
    is_preset = path.parent == _PRESETS
    if path.suffix.lower() == ".cfg":
        document = read_cfg(path)
    else:
        document = read_yaml(path, source=f"preset {path.stem}" if is_preset else None)
    layers = _layers(document, path.parent, (*extended_by, path))
    layers[-1].data.setdefault("name", path.stem[:200])
    return layers


class _ConfigFile(Config):
    """The keys of a file. Only its key names are used: no file has to be complete by itself."""

    extends: str


def _layers(document: Document, folder: Path, files: tuple[Path, ...]) -> list[Document]:
    """List the document and all that it extends, the base first."""
    document = _with_own_standard(normalise_keys(_ConfigFile, document), folder)
    if "extends" not in document.data:
        return [document]
    base, place = document.data.pop("extends"), document.place(("extends",))
    if not isinstance(base, str | os.PathLike):
        raise Error(f"{place}: 'extends' takes one preset or file, such as {DEFAULT_PRESET}.")
    layers = _file_layers(_locate(base, folder, f"{place}: "), files)
    for key in _NOT_INHERITED:
        layers[-1].data.pop(key, None)
    return [*layers, document]


def _override_layer(overrides: Mapping[str, object]) -> Document:
    if not isinstance(overrides, Mapping):
        raise Error("Overrides are a dict of dotted keys, such as {'array.rows': 64}.")
    data = {key: _override_value(key, value) for key, value in overrides.items()}
    return _with_own_standard(normalise_keys(Config, Document(data, "--set")), Path())


def _with_own_standard(document: Document, folder: Path) -> Document:
    """Put a user's DRAM standard in the place of its file's name, so that the config is whole."""
    dram = document.data.get("dram")
    is_given = isinstance(dram, dict) and "standard" in dram
    if is_given and (standard := own_standard(document.part("dram").part("standard"), folder)):
        dram["standard"] = standard
    return document


def _override_value(key: str, value: object) -> object:
    """Take text as it is, unless it is YAML's null or an inline mapping."""
    if isinstance(value, str) and (value.startswith("{") or value.lower() in ("null", "~")):
        return parse_yaml(value.lower(), f"--set {key}").data
    return value


def _resolve(layers: list[Document], source: str) -> Config:
    data: dict[str, Any] = {}
    given_in: dict[KeyPath, int] = {}
    places: dict[KeyPath, str] = {}
    for index, layer in enumerate(layers):
        merge_into(data, layer.data)
        given_in |= dict.fromkeys(layer.places, index)
        places |= layer.places
    _drop_nulls(data)
    drop_changed(data, (layer.places for layer in layers))
    document = Document(data, source, places)
    config = validate(Config, document)
    for name, section in config:
        for key, decider in section.unused_keys().items() if isinstance(section, Section) else ():
            if data.get(name, {}).pop(key, None) is None:
                continue
            if given_in[name, key] >= given_in.get((name, decider), 0):
                setting = config.to_dict()[name].get(decider, "unset")
                raise Error(
                    f"{places[name, key]}: '{dotted((name, key))}' has no effect while "
                    f"'{name}.{decider}' is {setting}. Remove it, or change '{name}.{decider}'."
                )
    _refuse_idle_technology(document, given_in)
    return validate(Config, document)


def _refuse_idle_technology(document: Document, given_in: Mapping[KeyPath, int]) -> None:
    """Refuse a change of the process on top of a config that fixes all that would follow it."""

    def is_fixed_before(path: KeyPath, layer: int) -> bool:
        section = reduce(lambda data, key: data.get(key, {}), path[:-1], document.data)
        return path[-1] in section and given_in[path] < layer

    for key in document.data.get("technology", ()):
        layer = given_in["technology", key]
        if all(is_fixed_before(path, layer) for path in FOLLOWERS[key]):
            raise Error(
                f"{document.places['technology', key]}: 'technology.{key}' has no effect, since "
                "the config fixes the energies and areas that would follow it. Remove those, or "
                "add --set energy=null --set area=null."
            )


def _drop_nulls(data: dict[str, Any]) -> None:
    """Unset each key that is null, so that its default holds or it is reported as missing."""
    for key, value in list(data.items()):
        if value is None:
            del data[key]
        elif isinstance(value, dict):
            _drop_nulls(value)
