"""The CPU time of whole commands, as a multiple of that of `import torch` in the same run.

Each command runs in a process of its own, on a cache that holds only the compiled simulator unless
the row says otherwise. Each figure is the least of three rounds, taken in turn.
"""

import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from npucc.tools.run.cache import store

ROUNDS = 3
# The shape of a language model of about 14 billion parameters.
FORTY_LAYERS = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_attention_heads": 40,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "num_hidden_layers": 40,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
}
DECODE = "--no-weights --dtype bf16 --phase decode --context 4096 --set dram.capacity=256GiB"
# A row's command, and whether it finds what the row before it has cached.
ROWS = {
    "40 layers, decode, first time": (f"run hf:forty -c tpuv6e {DECODE}", False),
    "the same on another chip": (f"run hf:forty -c tpuv4 {DECODE}", True),
    "llama3-8b, decode, first time": (f"run llama3-8b -c tpuv6e {DECODE}", False),
    "llama3-70b, decode, first time": (f"run llama3-70b -c tpuv6e {DECODE}", False),
    "resnet18, first time": ("run resnet18 --no-weights", False),
    "resnet18, second time": ("run resnet18 --no-weights", True),
    "ddp resnet50, first time": ("ddp resnet50", False),
}


def cpu_seconds(*arguments):
    def used():
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    before = used()
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
    return used() - before


def one_round():
    seconds = {"import torch": cpu_seconds("-c", "import torch")}
    for name, (command, is_cached) in ROWS.items():
        for shelf in () if is_cached else store.SHELVES:
            shutil.rmtree(store.folder() / shelf, ignore_errors=True)
        seconds[name] = cpu_seconds("-m", "npucc", *command.split())
    return seconds


with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    os.environ["XDG_CACHE_HOME"] = folder
    Path("forty").mkdir()
    Path("forty/config.json").write_text(json.dumps(FORTY_LAYERS))
    cpu_seconds("-m", "npucc", "run", "gemm:8x8x8")  # compiles the simulator
    rounds = [one_round() for _ in range(ROUNDS)]
least = {name: min(each[name] for each in rounds) for name in rounds[0]}
for name, seconds in least.items():
    print(f"{name:32} {seconds:6.2f} s {seconds / least['import torch']:6.2f}")
ratio = least["llama3-70b, decode, first time"] / least["llama3-8b, decode, first time"]
print(f"llama3-70b over llama3-8b: {ratio:.2f}")
