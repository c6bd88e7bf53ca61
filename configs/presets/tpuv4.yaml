# Sources
#   [C] Google Cloud TPU documentation
#   [J] JAX, jax/_src/tpu_info.py at 046c7bd
#   [T] Jouppi et al., "Ten Lessons From Three Generations Shaped Google's TPUv4i", ISCA 2021
#   [B] "How to Scale Your Model", tpus.md at 0819a7d
# The vector unit and scratchpad are those of TPU v3 [J, B]. So are the guesses, which are inherited.
format_version: 1
extends: tpuv3-core
name: tpuv4
description: A TPU v4 chip of two cores with four 128x128 arrays each, and 128 MiB of shared memory
cores: 2                  # [J]
clock: 1050MHz            # [T], for TPU v4i; it gives the 275 TFLOP/s of [C]
array:
  count: 4                # [J]
shared_memory:
  size: 128MiB            # [J]: CMEM
  bytes_per_cycle: 4096   # guess: between the rates of DRAM and of a scratchpad
  latency_cycles: 32      # guess
network:
  link_bytes_per_cycle: 4096  # guess: one core can take all of the shared memory's rate
dram:
  channels: 32            # guess: as TPU v3
  clock: 1200MHz          # gives the 1,230 GB/s of [J]; [C] states 1,200 GB/s
  capacity: 32GiB         # [C]
links:
  bandwidth: 45GB/s       # [B]
  dimensions: 3           # [C]
  wraparound: 4           # [B]
technology:
  node_nm: 7              # Jouppi et al., "TPU v4", ISCA 2023
