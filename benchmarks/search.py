"""How near a search of a fifth of a grid comes to the best chip within the limits, by seed."""

import tempfile

import npucc

MODELS = ["gemm:512x1024x512", "gemm:4x2048x2048"]
VARY = {
    "array.rows=array.cols": [16, 32, 48, 64, 96, 128],
    "cores": [1, 2, 4],
    "scratchpad.size": ["128KiB", "256KiB", "512KiB", "1MiB", "2MiB"],
    "dram.channels": [1, 2, 4],
    "clock": ["600MHz", "1000MHz"],
}
LIMIT = {"area": 12, "power": 2.5}

with tempfile.TemporaryDirectory() as folder:
    common = {"config": "edge", "dtype": "bf16", "limit": LIMIT, "weight": {MODELS[1]: 3}}
    whole = npucc.search(MODELS, VARY, trials=540, json=f"{folder}/all.json", **common).to_dict()
    within = sum(design["meets_limits"] for design in whole["designs"])
    print(f"{within} of {whole['grid_points']} chips are within the limits")
    for seed in range(1, 6):
        found = npucc.search(MODELS, VARY, trials=whole["grid_points"] // 5, seed=seed, **common)
        excess = found.to_dict()["best"]["objective"] / whole["best"]["objective"] - 1
        print(f"seed {seed}: {excess:.1%} above the best", flush=True)
