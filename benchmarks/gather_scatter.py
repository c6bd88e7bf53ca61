"""Cycles of a gather and of a scatter by DMA, as one-hot products, and as the compiler picks."""

import sys

import torch

import npucc

WAYS = ("dma", "one-hot", "auto")
# Packs, then the rows, the indices and the channels of each.
SHAPES = ((1, 4, 8192, 300), (1, 128, 8192, 128), (128, 24, 50, 300), (8, 248, 512, 300))
SHAPES += ((1, 2048, 8192, 300), (1, 16384, 8192, 128))


class Move(torch.nn.Module):
    def __init__(self, scatters):
        super().__init__()
        self.scatters = scatters

    def forward(self, rows, edges, indices):
        indices = indices[..., None].expand_as(edges)
        if self.scatters:
            return torch.zeros_like(rows).scatter_add(1, indices, edges)
        return rows.gather(1, indices)


def main(config="tpuv3-core"):
    torch.manual_seed(0)
    print(f"{'':8}{'packs, rows, indices, channels':32}", *(f"{way:>9}" for way in WAYS))
    worst = 1.0
    for shape in SHAPES:
        packs, rows, picks, width = shape
        tensors = [torch.randn(packs, count, width).bfloat16() for count in (rows, picks)]
        inputs = (*tensors, torch.randint(rows, (packs, picks)))
        for name in ("gather", "scatter"):
            module = Move(name == "scatter")
            programs = (npucc.compile(module, inputs, config, gather_scatter=way) for way in WAYS)
            cycles = [npucc.simulate(program).to_dict()["cycles"] for program in programs]
            print(f"{name:8}{shape!s:32}", *(f"{each:9,}" for each in cycles))
            worst = max(worst, cycles[-1] / min(cycles))
    print(f"worst ratio of auto to the quicker way: {worst:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
