"""What is fuzzed. A target damages a sound input, writes it to a folder and gives its reader."""

import io
import json
import signal
import zipfile
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import numpy as np

from npucc import Error
from npucc.backend_sim.census import executed_counts
from npucc.backend_sim.hazards.checker import check_hazards
from npucc.backend_sim.launch import Launch
from npucc.compiler.mapping import read_mapping
from npucc.configs.load import load_config
from npucc.configs.topology import load_topology
from npucc.ir.assembly.assemble import assemble
from npucc.ir.assembly.disassemble import disassemble
from npucc.ir.container import load_binary, save_binary
from npucc.ir.encoding import encode
from npucc.ir.text.document import parse_ir, print_ir
from npucc.ir.text.source import Source
from npucc.tools.run.archives import open_arrays
from npucc.tools.run.program import Program
from npucc.tools.studies.bench.suite import load_variants
from npucc.tools.studies.colocation.arrivals import read_times
from npucc.tools.studies.colocation.scenario import load_scenario
from npucc.tools.studies.dram_traces import read_trace
from npucc.tools.studies.saved import page_of_file
from npucc.tools.studies.single_run import time_program
from npucc.tools.workloads.ir_text.storage import read_ir
from npucc.tools.workloads.models.layer_tables import read_topology
from tests.fuzzing.mutations import mutated_bytes, mutated_json, mutated_record, mutated_text

ROOT = Path(__file__).parents[2]
RUN_SECONDS = 0.1  # a sound program may be long, so it is cut off

LAYERS = (
    "Layer,IFMAP Height,IFMAP Width,Filter Height,Filter Width,Channels,Num Filter,Strides\n"
    'a,9,9,3,3,4,8,2\n"b DP",7,7,1,1,8,1,1\n',
    "sep=;\nname;M;N;K;batch\nq;1,024;64;1e3;2\n",
)
ARRIVALS = ("id,time (ms)\n1,0.5\n2,3\n", "# times\n1us\n2 ms\n")
TRACES = ("R 0x40 64\nW 128 4KiB\n", "op,address,size\nread,64,32\n", "0x80 READ 5\n")
CFG = (
    "[a]\nArrayHeight: 8\nArrayWidth = 4\nDataflow: os\nInterfaceBandwidth: USER\nBandwidth: 9,9\n"
)
CFG += "".join(f"{buffer}SramSzkB: 64\n" for buffer in ("Ifmap", "Filter", "Ofmap"))
MATRIX = "\tGPU0\tGPU1\tmlx5_0\nGPU0\t X \tNV4\tPIX\t0-11\nGPU1\tNV4\t X \tSYS\t0-11\n"
MESH = "kind: mesh\nshape: 2x3\nexceptions:\n  - {between: [0, 1], bandwidth: 1GB/s}\n"
MAPPING = "format_version: 1\nlayers:\n- {name: a, tiles: {m: 8}, order: [m], engines: [array]}\n"
SUITE = """a_options: &a
  data: {x: {regexp: 'x: (.*)', skip: 1}}
  derived: {y: {expr: '2 * {x} / {n}'}}
  output: [[X, x]]
b: {<<: *a, cmd: 'python3 b.py {n} $HOME', parameters: {n: '1,2'}, env: {A: 1}, timeout: 5}
c: {cmd: c, parameters: [[n, m], [1, 2]]}
"""


class CutOff(BaseException):
    pass


def files_of(*patterns):
    return [path.read_text() for pattern in patterns for path in sorted(ROOT.glob(pattern))]


PROGRAMS = files_of("examples/*.s", "tests/fuzzing/*.s")


@cache
def sound_binaries():
    """Those that steer addresses get their examples, as compiled ones do."""
    binaries = [assemble(Source("seed.s", text)) for text in PROGRAMS]
    return [
        each
        if each.constants is not None
        else type(each)(each.manifest, each.code, np.empty(0, np.uint8), zeros_for(each))
        for each in binaries
    ]


def zeros_for(binary):
    inputs = binary.manifest.inputs
    return {tensor.name: np.zeros(tensor.shape, tensor.dtype.numpy) for tensor in inputs}


@cache
def sound_members(number):
    path = Path("sound.npu")
    save_binary(sound_binaries()[number], path)
    with zipfile.ZipFile(path) as archive:
        return path.read_bytes(), {name: archive.read(name) for name in archive.namelist()}


def run(binary, seconds=RUN_SECONDS):
    """Everything that can be done with a binary."""
    disassemble(binary)
    uses = [
        lambda: executed_counts(Launch(binary)),
        lambda: str(check_hazards(Launch(binary))),
        lambda: report_of(binary, None),
    ]
    if binary.manifest.dram_bytes < 2**24:
        uses.append(lambda: report_of(binary, list(zeros_for(binary).values())))
    for use in uses:
        with suppress(Error, CutOff):
            try:
                signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
                use()
            finally:
                signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def report_of(binary, inputs):
    report = time_program(Program(binary), binary.config, inputs)
    assert report.cycles >= 0
    return report.to_json()


def text_target(name, seeds, read):
    def target(random):
        text = mutated_text(random.choice(seeds), random)
        return name, text.encode(errors="replace"), read

    return target


def read_program(path):
    file = read_ir(path)
    header = file.document.header
    file.verify(load_config("edge", {"cores": header.cores} if header.cores else None))
    text = print_ir(file.program, header, False)
    try:
        again = parse_ir(Source("printed", text))
    except Error as error:
        raise AssertionError(f"what was printed does not parse: {error}") from error
    assert print_ir(again.program, again.header, False) == text


def read_assembly(path):
    save_binary(assemble(Source.read(path)), "assembled.npu")
    try:
        binary = load_binary("assembled.npu")
    except Error as error:
        raise AssertionError(f"what was assembled does not load: {error}") from error
    run(binary)


def damaged_container(random):
    """It must be refused, unless the damage changes nothing."""
    number = random.randrange(len(PROGRAMS))

    def read(path):
        save_binary(load_binary(path), "again.npu")
        assert Path("again.npu").read_bytes() == sound_members(number)[0]

    return "damaged.npu", mutated_bytes(sound_members(number)[0], random), read


def forged_container(random):
    """Its checksums are right, and its content is not."""
    number = random.randrange(len(PROGRAMS))
    members, choice = dict(sound_members(number)[1]), random.random()
    if choice < 0.3:
        manifest = mutated_json(json.loads(members["manifest.json"]), random)
        members["manifest.json"] = json.dumps(manifest)
    elif choice < 0.4:
        members["code.bin"] = mutated_bytes(members["code.bin"], random)
    else:
        code = sound_binaries()[number].code
        for _ in range(random.choice((1, 2, 3))):
            with suppress(ValueError):
                code = mutated_record(code, random)
        members["code.bin"] = encode(code)
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return "forged.npu", data.getvalue(), lambda path: run(load_binary(path))


def damaged_arrays(random):
    data = io.BytesIO()
    random.choice((np.savez, np.savez_compressed))(data, x=np.arange(6).reshape(2, 3))
    return "arrays.npz", mutated_bytes(data.getvalue(), random), open_arrays


@cache
def sound_report():
    return json.loads(report_of(sound_binaries()[0], None))


def damaged_report(random):
    return "report.json", json.dumps(mutated_json(sound_report(), random)).encode(), page_of_file


TARGETS = {
    "ir": text_target("in.mlir", files_of("examples/*.mlir", "tests/**/*.mlir"), read_program),
    "assembly": text_target("in.s", PROGRAMS, read_assembly),
    "container": damaged_container,
    "forged": forged_container,
    "arrays": damaged_arrays,
    "report": damaged_report,
    "topology": text_target(
        "box.yaml", [MATRIX, MESH, *files_of("configs/topologies/*.yaml")], load_topology
    ),
    "layers": text_target("layers.csv", LAYERS, read_topology),
    "arrivals": text_target("times.csv", ARRIVALS, read_times),
    "trace": text_target("trace.txt", TRACES, partial(read_trace, dram=load_config().dram)),
    "cfg": text_target("chip.cfg", [CFG], load_config),
    "config": text_target("chip.yaml", files_of("configs/presets/*.yaml"), load_config),
    "scenario": text_target("scenario.yaml", files_of("examples/colocation/*.yaml"), load_scenario),
    "mapping": text_target("mapping.yaml", [MAPPING], read_mapping),
    "suite": text_target("suite.yml", [SUITE], lambda path: load_variants([path])),
}
