"""Should the next edge chip get a larger array or more DRAM channels?

python examples/array_or_bandwidth.py     # writes array_or_bandwidth.pdf
"""

import matplotlib.pyplot as plt
import pandas as pd

import npucc

models = ["resnet18", "bert-base"]
vary = {"array.rows=array.cols": [16, 32, 64], "dram.channels": [1, 2, 4]}
rows = pd.DataFrame(npucc.sweep(models, vary, "edge", dtype="bf16").to_rows())
rows["milliseconds"] = rows.seconds * 1e3

figure, panels = plt.subplots(1, len(models), figsize=(7, 2.6), layout="constrained")
for panel, (model, points) in zip(panels, rows.groupby("model", sort=False), strict=True):
    for channels, line in points.groupby("dram.channels"):
        panel.plot(line.area_mm2, line.milliseconds, marker="o", label=channels)
    panel.set(title=model, xlabel="Area (mm²)", ylabel="Latency (ms)", ylim=0)
panels[0].legend(title="DRAM channels")
figure.savefig("array_or_bandwidth.pdf")

quickest = rows.loc[rows.groupby("model").seconds.idxmin()]
print(
    quickest[["model", "array.rows", "dram.channels", "milliseconds", "limit"]].to_string(
        index=False
    )
)
