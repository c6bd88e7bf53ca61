"""The modelled power of the TPU presets in bf16, beside the published figures."""

import npucc
from npucc.configs.load import load_config
from npucc.tools.run.options import Options
from npucc.tools.workloads.named import capture_named

PUBLISHED_WATTS = {"tpuv3": "123 / 220 / 262", "tpuv4": "121 / 170 / 192"}  # least, mean, most
WORKLOADS = {"gemm:4096x4096x4096": None, "resnet18": 32, "gemm:8x8192x8192": None}

print(f"{'':22}", *(f"{chip:>16}" for chip in PUBLISHED_WATTS))
for model, batch in WORKLOADS.items():
    capture = capture_named(model, Options(batch=batch, dtype="bf16", weights=False))
    reports = [npucc.simulate(capture.compile(load_config(chip))) for chip in PUBLISHED_WATTS]
    print(f"{model:22}", *(f"{r.to_dict()['energy']['average_watts']:16.0f}" for r in reports))
print(f"{'published':22}", *(f"{watts:>16}" for watts in PUBLISHED_WATTS.values()))
