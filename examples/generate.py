"""Generate text greedily, token by token, on the simulated chip.

python examples/generate.py --model openai-community/gpt2 --tokens 16 "The capital of France is"
"""

import argparse

import torch
from transformers import AutoTokenizer

import npucc


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default="The best way to design a chip is")
    parser.add_argument("--model", default="openai-community/gpt2", help="a hub id or a folder")
    parser.add_argument("--tokens", type=int, default=16)
    parser.add_argument("--config", default="tpuv6e")
    parser.add_argument("--weight-dtype", choices=("int8", "int4"))
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    prompt = tokenizer(arguments.prompt, return_tensors="pt").input_ids
    length = prompt.shape[1]
    prefill, decode = (
        npucc.compile_llm(
            f"hf:{arguments.model}",
            arguments.config,
            phase=phase,
            seq=length,
            context=length + arguments.tokens,
            weight_dtype=arguments.weight_dtype,
        )
        for phase in ("prefill", "decode")
    )

    token = prefill.run(prompt).argmax(-1, keepdim=True)
    decode.write_state(prefill.read_state())
    print(arguments.prompt + tokenizer.decode(token[0]), end="", flush=True)
    for position in range(length, length + arguments.tokens - 1):
        token = decode.run(token, torch.tensor(position)).argmax(-1, keepdim=True)
        print(tokenizer.decode(token[0]), end="", flush=True)

    first = npucc.simulate(prefill).seconds
    last = npucc.simulate(decode.with_argument(length + arguments.tokens - 2)).seconds
    print(f"\n\nOn {arguments.config}: {first * 1e3:.3f} ms to the first token, ", end="")
    print(f"{last * 1e3:.3f} ms for the last ({1 / last:,.0f} tokens/s)")


if __name__ == "__main__":
    main()
