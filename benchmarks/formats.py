"""What formats and sparsity do to bytes and time, and what they cost a pretrained model."""

import sys

import torch
from torch import nn

import npucc
from npucc.tools.workloads.formats import storage_of

TEXT = (
    "A compiler turns a program that people can read into one that a machine can run. Most of its "
    "time goes into deciding where each value should live, and in which order the work is done. A "
    "simulator then tells the architect how long that program would take on a chip that has not "
    "been built, so that mistakes are found while they are still cheap to mend."
)


def decode_bytes():
    def read(**options):
        step = {"phase": "decode", "dtype": "bf16", "weights": False} | options
        return npucc.run("llama3-8b", "tpuv6e", **step).to_dict()

    plain = read(seq=16)
    for name in ("int8", "int4", "fp8", "mxfp8", "mxfp4", "nvfp4"):
        report, wanted = read(seq=16, weight_dtype=name), storage_of(name).format.bits
        bits = 16 * report["dram"]["read_bytes"] / plain["dram"]["read_bytes"]
        print(f"{name}: {bits:.3f} bits read for {wanted}; {report['seconds'] * 1e3:.2f} ms")
    for name in (None, "fp8", "int8"):
        report = read(seq=2048, context=8192, batch=8, kv_dtype=name)
        size = report["dram"]["read_bytes"] - plain["dram"]["read_bytes"]
        print(f"cache in {name}: {size / 1e9:.2f} GB read; {report['seconds'] * 1e3:.2f} ms")


def products():
    bf16, fp8 = (
        npucc.run("gemm:8192x8192x8192", "tpu7x", dtype=each, weights=False).seconds
        for each in ("bf16", "fp8")
    )
    print(f"fp8 on tpu7x: {bf16 / fp8:.2f} times as quick as bf16")
    torch.manual_seed(0)
    layer, x = nn.Linear(4096, 4096, bias=False).bfloat16(), torch.zeros(4096, 4096).bfloat16()

    def timed(overrides=None, **options):
        return npucc.simulate(npucc.compile(layer, (x,), "tpuv3-core", overrides, **options))

    dense, sparse = (
        timed(weights=False),
        timed({"array.sparsity": "2:4"}, weights=False, sparsity="2:4"),
    )
    share = sparse.to_dict()["memory"]["weight_bytes"] / layer.weight.nbytes
    print(f"2:4: {dense.seconds / sparse.seconds:.2f} times as quick, {share:.2%} of the bytes")
    kept = (torch.randperm(32 * 32) < 256).reshape(32, 32)
    layer.weight.data *= torch.kron(kept, torch.ones(128, 128))
    print(f"75% of the blocks zero: {dense.seconds / timed().seconds:.2f} times as quick")


def pretrained(name="HuggingFaceTB/SmolLM2-135M-Instruct"):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(name, use_cache=False).float().eval()
    tokens = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    tokens, rates = (
        tokens[:, :64],
        {"fp8": 2, "int8": 2, "mxfp8": 2, "mxfp4": 4, "int4": 4, "nvfp4": 4},
    )
    chip = {f"array.rates.{key}": rate for key, rate in rates.items()} | {"array.sparsity": "2:4"}
    chip |= {"array.rows": 64, "array.cols": 64, "scratchpad.bytes_per_cycle": 1024}
    with torch.no_grad():
        want = model(tokens).logits
    for options in (
        {},
        *({"weight_dtype": each} for each in ("int8", "fp8", "int4", "nvfp4", "mxfp4")),
        *({"dtype": each} for each in ("int8", "fp8", "mxfp8", "mxfp4")),
        {"sparsity": "2:4"},
    ):
        program = npucc.compile(model, (tokens,), "edge", chip, **{"dtype": "bf16"} | options)
        got, report = program.run(tokens).logits.float(), npucc.simulate(program)
        snr_db = 10 * (want.square().sum() / (got - want).square().sum()).log10()
        agreement = (got.argmax(-1) == want.argmax(-1)).float().mean()
        joules = report.to_dict()["energy"]["total_joules"]
        print(
            f"{options}: {report.seconds * 1e3:.2f} ms, {joules * 1e3:.1f} mJ, {snr_db:.1f} dB, "
            f"{agreement:.0%}",
            flush=True,
        )


if __name__ == "__main__":
    for part in sys.argv[1:] or ("decode_bytes", "products", "pretrained"):
        globals()[part]()
