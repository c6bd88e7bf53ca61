"""Timelines for Perfetto, in the JSON of the Trace Event Format."""

import json
import warnings
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from npucc import files
from npucc.backend_sim.dram.state import NEVER
from npucc.backend_sim.timing.cluster import ClusterTiming
from npucc.backend_sim.timing.job import Job
from npucc.backend_sim.timing.results import STALL_CAUSES, UNITS, units_of
from npucc.backend_sim.timing.state import BUSY, COMMAND, DMA_QUEUES, IDLE, SPAN
from npucc.configs.schema import Config
from npucc.errors import Error, suggestion
from npucc.quantities import size
from npucc.tools.run.simulation_options import SimulationOptions
from npucc.tools.run.tracing.series import SLICE, Bins, bus_transfers, merged, slices_of
from npucc.version import VERSION

FORMAT_VERSION = 1
COUNTERS = ("DRAM read GB/s", "DRAM write GB/s", "Scratchpad GB/s")  # the first two by direction

_LAYERS, _LINKS = len(UNITS), len(UNITS) + 1  # the tracks after those of the units
_CATEGORIES = {_LAYERS: "layer", _LINKS: "collective"}
_CHIP_PID = 1
_BINS, _LEAST_BIN_CYCLES = 2048, 64

Event = dict[str, Any]


class Trace:
    """An `EventLog`. When it would hold too many slices, its window ends sooner."""

    def __init__(
        self,
        options: SimulationOptions,
        jobs: Sequence[Job],
        config: Config,
        are_chips: bool = False,
    ) -> None:
        self._are_chips, self._processes = are_chips, len(jobs)
        self._options, self._jobs, self._config = options, jobs, config
        self._start, end = options.window_cycles(config.clock_hz)
        self._end = self._wanted_end = min(end, NEVER) if end else NEVER
        self._first_sites = np.array([job.chip_cores[0] for job in jobs])
        self._parts = [np.zeros(0, SLICE)]
        self._bins: Bins | None = None
        self._names: Sequence[str] = ()
        self._is_shown = np.zeros(0, bool)
        known = [layer.name for job in jobs for layer in job.binary.manifest.layers]
        for pattern in options.trace_layers:
            if not any(_matches(name, pattern) for name in known):
                raise Error(
                    f"--trace-layers {pattern} matches no layer.{suggestion(pattern, known)} "
                    f"Layers have names like '{known[-1]}', and * stands for any text."
                )

    def __call__(self, events: np.ndarray, names: Sequence[str]) -> None:
        if not self._names:
            patterns = self._options.trace_layers or ("*",)
            self._names = names
            self._is_shown = np.array([any(_matches(n, p) for p in patterns) for n in names])
        events = events[self._is_shown[events["layer"]] & (events["start"] < self._end)]
        self._count_traffic(events)
        if len(slices := merged(self._clipped(np.concatenate(list(self._slices(events)))))):
            self._parts.append(slices)
        if sum(map(len, self._parts)) > 1.1 * self._options.trace_limit:
            self._keep_bound()

    def add_links(self, timing: ClusterTiming) -> None:
        """Add each chip's collectives.

        A chip that was not simulated gets the layers of the first.
        """
        self._keep_bound()
        (slices,), self._processes = self._parts, len(timing.chips)
        for rank in range(len(self._jobs), self._processes):
            self._parts.append(slices[(slices["track"] == _LAYERS) & (slices["job"] == 0)])
            self._parts[-1]["job"] = rank
        first, last = slices["start"].min(initial=NEVER), slices["end"].max(initial=0)
        self._names = names = list(self._names)
        for each in timing.collectives:
            if not self._options.trace_layers or (
                first < each.end_cycle and each.start_cycle < last
            ):
                own = np.zeros(len(each.ranks), SLICE)
                own["job"], own["track"], own["layer"], own["pc"] = (
                    each.ranks,
                    _LINKS,
                    len(names),
                    -1,
                )
                own["start"], own["end"] = round(each.start_cycle), round(each.end_cycle)
                names.append(f"{each.pattern.value} of {size(each.size_bytes)}")
                self._parts.append(self._clipped(own))

    def _slices(self, events: np.ndarray) -> Iterator[np.ndarray]:
        spans = events[events["kind"] == SPAN]
        yield slices_of(spans[spans["site"] == self._first_sites[spans["job"]]], _LAYERS)
        # Transfers overlap, so their units show when any is under way; the others, each command.
        unit_counts = np.array([len(units_of(job.binary)) for job in self._jobs])
        for queue in range(unit_counts.max()):
            slices = slices_of(spans, queue)
            slices["activity"] = spans["activities"][:, queue]
            slices["activity"][unit_counts[spans["job"]] <= queue] = IDLE
            left_out = (IDLE,) if queue in DMA_QUEUES else (IDLE, BUSY)
            yield slices[~np.isin(slices["activity"], left_out)]
        commands = events[(events["kind"] == COMMAND) & ~np.isin(events["queue"], DMA_QUEUES)]
        slices = slices_of(commands, commands["queue"])
        slices["activity"], slices["pc"], slices["macs"] = BUSY, commands["pc"], commands["macs"]
        yield slices

    def _clipped(self, records: np.ndarray) -> np.ndarray:
        records = records.copy()
        for name in ("start", "end"):
            records[name] = records[name].clip(self._start, self._end)
        return records[records["start"] < records["end"]]

    def _count_traffic(self, events: np.ndarray) -> None:
        commands = events[events["kind"] == COMMAND]
        port_cycles = -(-commands["size_bytes"] // self._config.scratchpad.bytes_per_cycle)
        commands["end"] = np.maximum(commands["end"], commands["start"] + port_cycles)
        commands["direction"] = len(COUNTERS) - 1
        peak = self._config.dram.peak_bytes_per_second / self._config.clock_hz
        moves = np.concatenate([commands, bus_transfers(events, peak)])
        starts, ends = (moves[name].clip(self._start, self._end) for name in ("start", "end"))
        moves, starts, ends = (each[starts < ends] for each in (moves, starts, ends))
        if not len(moves):
            return
        if self._bins is None:
            origin = (
                int(starts.min()) if self._options.trace_layers and not self._start else self._start
            )
            self._bins = Bins(len(self._jobs) * len(COUNTERS), _BINS, origin, _LEAST_BIN_CYCLES)
        amounts = moves["size_bytes"] * ((ends - starts) / (moves["end"] - moves["start"]))
        self._bins.add(moves["job"] * len(COUNTERS) + moves["direction"], starts, ends, amounts)

    def _keep_bound(self) -> None:
        slices = merged(np.concatenate(self._parts))
        if len(slices) > (most := self._options.trace_limit):
            self._end = int(np.partition(slices["start"], most)[most])
        self._parts = [self._clipped(slices)]

    def write(self, path: files.PathLike) -> None:
        self._keep_bound()
        (slices,) = self._parts
        is_cut = self._end < self._wanted_end
        about = {
            "format_version": FORMAT_VERSION,
            "npucc_version": VERSION,
            "clock_hz": self._config.clock_hz,
            "cut_at_cycle": self._end if is_cut else None,
        }
        head = json.dumps({"displayTimeUnit": "ns", "otherData": about})[:-1]
        with files.atomic_write(path) as file:
            file.write(f'{head}, "traceEvents": ['.encode())
            for number, event in enumerate(self._events(slices)):
                text = json.dumps(event, separators=(",", ":"))
                file.write(f"{',' if number else ''}\n{text}".encode())
            file.write(b"\n]}\n")
        if is_cut:
            warnings.warn(
                f"{path} ends at cycle {self._end:,}, where it reached {len(slices):,} slices. "
                "Choose a part with --trace-window or --trace-layers, or raise --trace-limit.",
                stacklevel=2,
            )
        elif not len(slices):
            warnings.warn(f"{path} is empty: nothing ran in that window.", stacklevel=2)

    def _events(self, slices: np.ndarray) -> Iterator[Event]:
        yield from self._track_names()
        yield from self._counters(int(slices["end"].max(initial=0)))
        in_time = slices[np.argsort(slices["start"], kind="stable")]
        for job, site, track, layer, activity, pc, macs, start, end in in_time.tolist():
            name, args = self._names[layer], {"cycle": start, "cycles": end - start}
            category = _CATEGORIES.get(track, "busy" if activity == BUSY else "stall")
            if category == "stall":
                name, args = f"stall: {STALL_CAUSES[activity]}", args | {"layer": name}
            if pc >= 0:
                args |= {"pc": pc, "macs": macs}
            # Both ends are whole nanoseconds, as in Perfetto, so that neighbours never overlap.
            yield {
                "ph": "X",
                "name": name,
                "cat": category,
                "pid": _pid(job),
                "tid": self._tid(job, site, track),
                "ts": self._nanoseconds(start) / 1000,
                "dur": (self._nanoseconds(end) - self._nanoseconds(start)) / 1000,
                "args": args,
            }

    def _track_names(self) -> Iterator[Event]:
        if not self._are_chips:
            yield from _label("process", f"chip {self._config.name}", _CHIP_PID)
        for number in range(self._processes):
            pid, job = _pid(number), self._jobs[number] if number < len(self._jobs) else None
            name = f"chip {number}"
            if job and not self._are_chips:
                name = job.name or job.binary.manifest.origin.model
            yield from _label("process", name if job else f"{name} (cores as chip 0)", pid)
            yield from _label("thread", "layers", pid, self._tid(number, 0, _LAYERS))
            if self._are_chips:
                yield from _label("thread", "links", pid, self._tid(number, 0, _LINKS))
            for site in job.chip_cores if job else ():
                for queue, unit in enumerate(units_of(job.binary) if job else ()):
                    tid = self._tid(number, site, queue)
                    yield from _label("thread", f"core {site} {unit}", pid, tid)

    def _counters(self, end: int) -> Iterator[Event]:
        """Yield the bandwidth counters of each chip, and of each tenant if there are several."""
        if self._bins is None:
            return
        edges, rates = self._bins.rates(end)
        by_job = rates.reshape(len(self._jobs), len(COUNTERS), -1) * self._config.clock_hz / 1e9
        owners = {} if self._are_chips else {_CHIP_PID: by_job.sum(axis=0)}
        if len(self._jobs) > 1 or self._are_chips:
            owners |= {_pid(job): rows for job, rows in enumerate(by_job)}
        for pid, rows in owners.items():
            for name, row in zip(COUNTERS, rows, strict=True):
                values = np.append(row.round(4), 0.0)
                for place in np.flatnonzero(np.diff(values, prepend=-1)):
                    when = self._nanoseconds(int(edges[place])) / 1000
                    args = {"value": float(values[place])}
                    yield {"ph": "C", "name": name, "pid": pid, "ts": when, "args": args}

    def _tid(self, job: int, site: int, track: int) -> int:
        """Number a track, uniquely in the file and above every process's number."""
        first = _pid(self._processes) + job * (self._config.cores * len(UNITS) + len(_CATEGORIES))
        if track in _CATEGORIES:
            return first + track - _LAYERS
        return first + len(_CATEGORIES) + site * len(UNITS) + track

    def _nanoseconds(self, cycle: int) -> int:
        return round(cycle * 1e9 / self._config.clock_hz)


def _pid(job: int) -> int:
    return _CHIP_PID + 1 + job


def _label(kind: str, name: str, pid: int, tid: int | None = None) -> Iterator[Event]:
    head = {"ph": "M", "pid": pid, "tid": tid or pid}
    yield head | {"name": f"{kind}_name", "args": {"name": name}}
    yield head | {"name": f"{kind}_sort_index", "args": {"sort_index": tid or pid}}


def _matches(name: str, pattern: str) -> bool:
    """Match a layer's name, where a module's path stands for the layers inside it too."""
    return name == pattern or fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
