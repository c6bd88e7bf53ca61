"""The wall time of `npucc --help`, against that of importing torch; the least of five each."""

import subprocess
import sys
from time import perf_counter


def seconds(*arguments):
    start = perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
    return perf_counter() - start


rounds = [(seconds("-m", "npucc", "--help"), seconds("-c", "import torch")) for _ in range(5)]
ours, torchs = map(min, zip(*rounds, strict=True))
print(f"npucc --help {ours:.2f} s, import torch {torchs:.2f} s, ratio {ours / torchs:.3f}")
