"""The modelled area and idle power of real chips, beside the published figures.

docs/reference/energy.md has the sources, and says what is assumed of each chip.
"""

from npucc.configs.load import load_config
from npucc.configs.physical import area_by_part_mm2


def like(preset, node_nm, rows, cols, rates, lanes, scratchpad, bytes_per_cycle, **others):
    keys = {
        "technology.node_nm": node_nm,
        "array": {"rows": rows, "cols": cols, "count": 1},
        "array.rates": dict.fromkeys(("fp32", "bf16", "fp16", "int8")) | rates,
        "vector": {"lanes": lanes, "alus": 1},
        "scratchpad": {"size": scratchpad, "bytes_per_cycle": bytes_per_cycle},
    }
    return load_config(preset, keys | others)


NO_DRAM = {"area.channel_mm2": 0}  # these are blocks of a larger die
V1 = {"clock": "700MHz", "dram": {"standard": "ddr4", "channels": 2, "clock": None}}
# A chip, its published area, and its published idle power.
CHIPS = {
    "TPU v1": (like("tpuv3-core", 28, 256, 256, {"int8": 1}, 256, "28MiB", 2048, **V1), "<330", 28),
    "TPU v2": (load_config("tpuv2"), "<625", 53),
    "TPU v3": (load_config("tpuv3"), "<700", 84),
    "TPU v4i": (load_config("tpuv4", {"cores": 1, "dram.channels": 16}), "<400", 55),
    "TPU v4": (load_config("tpuv4"), "<600", 90),
    "Gemmini": (load_config("gemmini", NO_DRAM), "1.03", None),
    "Exynos 2400 NPU": (
        like("edge", 4, 136, 128, {"int8": 1, "fp16": 0.5}, 512, "6MiB", 2048, **NO_DRAM),
        "12",
        None,
    ),
    "Eyeriss": (like("edge", 65, 12, 14, {"fp16": 1}, 1, "182KiB", 32, **NO_DRAM), "12.25", None),
}

print(f"{'':16} {'mm²':>7} {'published':>10} {'idle W':>8} {'published':>10}")
for name, (chip, published_mm2, published_watts) in CHIPS.items():
    mm2 = sum(area_by_part_mm2(chip, chip.area).values())
    idle = f"{chip.cores * chip.energy.static_per_core:8.0f} {published_watts or 0:10}"
    print(f"{name:16} {mm2:7.4g} {published_mm2:>10} {idle if published_watts else ''}")
