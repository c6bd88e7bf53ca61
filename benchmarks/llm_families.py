"""Current language models at their real width, against the bytes and MACs that they must spend.

`decode` holds a step's DRAM traffic against the weights that it uses plus its live state, and
`experts` a prefill's MACs and traffic against those of the routed experts. Each model has the depth
at which all its kinds of layer appear, on a `tpuv6e` with room for it.
"""

import tempfile

import click
import torch
import transformers

import npucc

CONTEXT, PROMPT = 4096, 2048
CHIP = ("tpuv6e", {"dram.capacity": "1024GiB"})
FAMILIES = {
    "deepseek_v3": {"num_hidden_layers": 2, "first_k_dense_replace": 1},
    "gpt_oss": {"num_hidden_layers": 2},
    "llama4_text": {"num_hidden_layers": 4},
    "qwen3_next": {"num_hidden_layers": 4},
    "gemma3_text": {"num_hidden_layers": 6, "sliding_window": 1024},
    "mamba2": {"num_hidden_layers": 2},
    "opt": {"num_hidden_layers": 2, "max_position_embeddings": CONTEXT},
    "mixtral": {"num_hidden_layers": 1},
    "qwen3_moe": {"num_hidden_layers": 1},
}


def step(family, **options):
    """Give the report of a step, and the model's parameters on the meta device."""
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family])
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    with tempfile.TemporaryDirectory() as folder:
        config.architectures = [type(model).__name__]
        config.save_pretrained(folder)
        program = npucc.compile_llm(f"hf:{folder}", *CHIP, dtype="bf16", weights=False, **options)
    return npucc.simulate(program).to_dict(), model


def expert_stacks(model):
    return [
        each for name, each in model.named_parameters() if ".experts." in name and each.dim() == 3
    ]


def used_bytes(model, tokens):
    """Count the weights that a step needs. Tokens choose their experts evenly."""
    table, stacks = model.get_input_embeddings().weight, expert_stacks(model)
    count = sum(each.numel() for each in model.parameters())
    count -= table.numel() * (table is not model.get_output_embeddings().weight)
    for stack in stacks:
        count -= stack.numel() * (1 - model.config.num_experts_per_tok / len(stack)) ** tokens
    return 2 * count


@click.group(help=__doc__)
def main():
    pass


@main.command()
@click.argument("families", nargs=-1)
def decode(families):
    for family in families or list(FAMILIES)[:7]:
        for batch in (1, 32):
            report, model = step(family, phase="decode", batch=batch, context=CONTEXT)
            needed = used_bytes(model, batch) + report["llm"]["live_cache_bytes"]
            moved = report["dram"]["read_bytes"] + report["dram"]["write_bytes"]
            least_seconds = needed / (report["peak"]["dram_gb_per_s"] * 1e9)
            ratios = f"bytes {moved / needed:.2f}, time {report['seconds'] / least_seconds:.2f}"
            print(f"{family:14} batch {batch:2}: {ratios}", flush=True)


@main.command()
def experts():
    for family in ("mixtral", "qwen3_moe"):
        report, model = step(family, phase="prefill", seq=PROMPT)
        stacks, layers = (
            expert_stacks(model),
            [x for x in report["layers"] if "experts" in x["name"]],
        )
        routed = sum(each[0].numel() for each in stacks) * PROMPT * model.config.num_experts_per_tok
        products = [layer for layer in layers if layer["macs"]]
        read = sum(layer["dram"]["read_bytes"] for layer in products) / sum(
            2 * x.numel() for x in stacks
        )
        share = sum(x["cycles"] for x in products) / sum(x["cycles"] for x in layers)
        print(
            f"{family:10} MACs {sum(x['macs'] for x in layers) / routed:.2f}; its products read "
            f"{read:.2f} of the experts' bytes, and take {share:.0%} of the experts' time"
        )


if __name__ == "__main__":
    main()
