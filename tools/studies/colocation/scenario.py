"""Reading a scenario, and settling all that it leaves open. No model's code runs here."""

import csv
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
from typing import Any

from npucc.configs.documents import (
    MAX_FILE_BYTES,
    Document,
    KeyPath,
    dotted,
    parse_json,
    parse_yaml,
)
from npucc.configs.load import DEFAULT_PRESET, ConfigSource, load_config, preset_names
from npucc.configs.schema import Config
from npucc.configs.validation import normalise_keys, validate
from npucc.errors import Error
from npucc.files import PathLike, read_text, require_short
from npucc.tools.run.plugins.extensions import Policy
from npucc.tools.run.plugins.loading import Plugin
from npucc.tools.run.plugins.policies import policy_named
from npucc.tools.run.program import Program
from npucc.tools.studies.colocation.arrivals import read_times
from npucc.tools.studies.colocation.schema import OPTION_NAMES, ScenarioFile, Tenant

ScenarioSource = PathLike | Mapping[str, Any]


@dataclass(frozen=True)
class Scenario:
    """A scenario with all that its file left open settled.

    Every tenant has its `cores`, `requests` and `shared_memory`, and no file of arrivals.
    """

    file: ScenarioFile
    config: Config
    alone: Config | None
    folder: Path
    document: Document
    programs: Mapping[int, Program]  # given from Python in place of a MODEL, by tenant
    plugins: tuple[Plugin, ...]  # for all the tenants
    policy: Policy | None  # if `time_slicing` names a plugin's

    def to_dict(self) -> dict[str, Any]:
        """Return plain data that loads to the same scenario."""
        data = self.file.model_dump(mode="json", exclude_none=True, exclude={"config", "alone"})
        for number, tenant in enumerate(data["tenants"]):
            unused = OPTION_NAMES if self.is_binary(number) else frozenset()
            kept = {key: value for key, value in tenant.items() if key not in unused}
            data["tenants"][number] = {"name": tenant["name"], "model": tenant["model"]} | kept
        alone = {"alone": self.alone.to_dict()} if self.alone else {}
        return data | {"folder": str(self.folder), "config": self.config.to_dict()} | alone

    def is_binary(self, number: int) -> bool:
        return number in self.programs or self.file.tenants[number].model.lower().endswith(".npu")


@contextmanager
def errors_at(document: Document, *path: str | int) -> Iterator[None]:
    """Name the place in the scenario that an error in the block comes from."""
    try:
        yield
    except Error as error:
        raise _refusal(document, path, str(error)) from error


def _refusal(document: Document, path: KeyPath, problem: str) -> Error:
    return Error(f"{document.place(path)}: {dotted(path)}: {problem}")


_POLICIES = ("first_come", "round_robin", "priority")


def load_scenario(
    source: ScenarioSource,
    config: ConfigSource | None = None,
    overrides: Mapping[str, object] | None = None,
    plugins: tuple[Plugin, ...] = (),
) -> Scenario:
    """Load a YAML file, a report or plain data. `config` and `overrides` change its chip."""
    document, folder = _read(source)
    document = normalise_keys(ScenarioFile, document)
    programs = _take_programs(document.data.get("tenants"))
    file = validate(ScenarioFile, document)
    if file.folder and (folder / file.folder).is_dir():  # a report may have left its folder
        folder /= file.folder
    if config is None:
        config = _chip(file.config or DEFAULT_PRESET, folder, document, "config")
    chip = load_config(config, overrides)
    alone = None if file.alone is None else _chip(file.alone, folder, document, "alone")
    with errors_at(document, "time_slicing"):
        policy = policy_named(file.time_slicing or _POLICIES[0], _POLICIES, plugins)
    _refuse_idle_keys(file, document)
    placed = (_on_its_kind(each, chip, document, n) for n, each in enumerate(file.tenants))
    file = file.model_copy(update={"tenants": tuple(placed)})
    _refuse_clashes(file, chip, document)
    tenants = tuple(
        _settled(tenant, file, chip, folder, document, number)
        for number, tenant in enumerate(file.tenants)
    )
    file = file.model_copy(update={"tenants": tenants})
    return Scenario(file, chip, alone, folder.resolve(), document, programs, plugins, policy)


def _read(source: ScenarioSource) -> tuple[Document, Path]:
    if isinstance(source, Mapping):
        return Document(source.get("scenario", source), "scenario"), Path()
    if not isinstance(source, str | os.PathLike):
        raise Error(f"A scenario is a file or a dict, not {type(source).__name__}.")
    text, folder = read_text(source), Path(source).parent
    if text.startswith("tenant,"):
        text = _scenario_cell(text)
    try:
        data = parse_json(text, str(source))
    except ValueError:
        require_short(len(text), MAX_FILE_BYTES, source)
        return parse_yaml(text, str(source)), folder
    if isinstance(data, dict) and data.get("kind", "colocate") != "colocate":
        raise Error(f"{source} is not a report of npucc colocate. Give one, or a scenario.")
    data = data.get("scenario", data) if isinstance(data, dict) else data
    return Document(data, str(source)), folder


def _scenario_cell(report: str) -> str:
    """Return the last cell of a CSV report's first row."""
    limit = csv.field_size_limit(len(report) + 1)
    try:
        return next(iter(csv.DictReader(StringIO(report))), {}).get("scenario") or ""
    finally:
        csv.field_size_limit(limit)


def _take_programs(tenants: Any) -> dict[int, Program]:
    programs = {}
    for number, tenant in enumerate(tenants if isinstance(tenants, list) else ()):
        if isinstance(tenant, dict) and isinstance(tenant.get("model"), Program):
            programs[number], tenant["model"] = tenant["model"], repr(tenant["model"])
    return programs


def _chip(source: Any, folder: Path, document: Document, key: str) -> Config:
    def located(name: Any) -> Any:
        is_file = isinstance(name, str) and name.strip().lower() not in preset_names()
        return os.path.join(folder, os.path.expanduser(name)) if is_file and "." in name else name

    if isinstance(source, Mapping) and "extends" in source:
        source = {**source, "extends": located(source["extends"])}
    with errors_at(document, key):
        return load_config(located(source))


def _refuse_idle_keys(file: ScenarioFile, document: Document) -> None:
    if file.quantum is not None and file.time_slicing != "round_robin":
        raise _refusal(document, ("quantum",), "it needs 'time_slicing: round_robin'.")
    if file.repeat and file.time_slicing == "priority":
        raise _refusal(document, ("repeat",), "by priority, one tenant would never run. Drop it.")
    has_no_ranks = file.time_slicing in (None, *_POLICIES[:2])
    for number, tenant in enumerate(file.tenants):
        for key, is_idle, problem in (
            ("priority", has_no_ranks, "it needs 'time_slicing: priority'."),
            ("batching", tenant.arrivals.closed, "a closed loop has one request at a time."),
            ("dram_weight", tenant.channels, "no other tenant uses its private channels."),
        ):
            if is_idle and getattr(tenant, key) is not None:
                raise _refusal(document, ("tenants", number, key), f"{problem} Or remove it.")


def _on_its_kind(tenant: Tenant, chip: Config, document: Document, number: int) -> Tenant:
    if tenant.kind is None:
        return tenant
    kinds = {each.name: tuple(each.numbers) for each in chip.by_kind()}
    if tenant.cores or tenant.kind not in kinds:
        problem = f"give one of {', '.join(kinds)}, and no 'cores' beside it."
        raise _refusal(document, ("tenants", number, "kind"), problem)
    return tenant.model_copy(update={"cores": kinds[tenant.kind], "kind": None})


def _refuse_clashes(file: ScenarioFile, chip: Config, document: Document) -> None:
    owners: dict[tuple[str, object], int] = {}
    for number, tenant in enumerate(file.tenants):
        if (first := owners.setdefault(("name", tenant.name), number)) != number:
            problem = f"'{tenant.name}' is the name of tenants[{first}] too. Choose another."
            raise _refusal(document, ("tenants", number, "name"), problem)
        for noun, given, count, advice in (
            ("core", tenant.cores or (), chip.cores, "Give it once, or set 'time_slicing'."),
            ("channel", tenant.channels or (), chip.dram.channels, "Channels are private."),
        ):
            for position, each in enumerate(given):
                first = owners.setdefault((noun, each), number)
                if not 0 <= each < count:
                    problem = f"'{chip.name}' has no {noun} {each}. Use 0 to {count - 1}."
                elif each in given[:position]:
                    problem = f"{noun} {each} is listed twice. Keep one."
                elif first != number and not (noun == "core" and file.time_slicing):
                    owner = file.tenants[first].name
                    problem = f"{noun} {each} of '{tenant.name}' belongs to '{owner}'. {advice}"
                else:
                    continue
                raise _refusal(document, ("tenants", number, f"{noun}s"), problem)
    named = sum(noun == "channel" for noun, _ in owners)
    for number, tenant in enumerate(file.tenants):
        if tenant.channels is None and named == chip.dram.channels:
            problem = (
                f"all channels are private, so none is left for '{tenant.name}'. Give it some."
            )
            raise _refusal(document, ("tenants", number), problem)


def _settled(
    tenant: Tenant, file: ScenarioFile, chip: Config, folder: Path, document: Document, number: int
) -> Tenant:
    arrivals, at = tenant.arrivals, ("tenants", number)
    if arrivals.file is not None:
        with errors_at(document, *at, "arrivals"):
            times = read_times(folder / os.path.expanduser(arrivals.file))
        arrivals = arrivals.model_copy(update={"file": None, "at": times})
    requests = tenant.requests or len(arrivals.at or [0])
    if arrivals.at and requests > len(arrivals.at):
        problem = f"there are only {len(arrivals.at):,} arrival times. Ask for no more."
        raise _refusal(document, (*at, "requests"), problem)
    with errors_at(document, *at):
        cores = tenant.cores or _default_cores(tenant, file, chip)
        shared_bytes = _shared_bytes(tenant, file.tenants, chip)
    return tenant.model_copy(
        update={
            "arrivals": arrivals,
            "requests": requests,
            "cores": cores,
            "shared_memory": shared_bytes,
        }
    )


def _default_cores(tenant: Tenant, file: ScenarioFile, chip: Config) -> tuple[int, ...]:
    """Give a tenant all cores if they are time-sliced, or else an equal part of the free ones."""
    if file.time_slicing:
        return tuple(range(chip.cores))
    free = sorted(set(range(chip.cores)).difference(*(each.cores or () for each in file.tenants)))
    names = sorted(each.name for each in file.tenants if each.cores is None)
    if not (count := len(free) // len(names)):
        raise Error(
            f"'{chip.name}' has {chip.cores} core(s), too few for each tenant to have its own. "
            "Use a chip with more, or set 'time_slicing: round_robin'."
        )
    return tuple(free[names.index(tenant.name) * count :][:count])


def _shared_bytes(tenant: Tenant, tenants: Sequence[Tenant], chip: Config) -> int:
    """Return the shared memory that a tenant asks for, or else an equal part of the rest."""
    size_bytes = chip.shared_memory.size_bytes
    rest = size_bytes - sum(each.shared_memory or 0 for each in tenants)
    if rest < 0:
        raise Error(
            f"the tenants ask for {size_bytes - rest:,} bytes of shared memory, and '{chip.name}' "
            f"has {size_bytes:,}. Ask for less."
        )
    if tenant.shared_memory is not None:
        return tenant.shared_memory
    return rest // sum(each.shared_memory is None for each in tenants)
