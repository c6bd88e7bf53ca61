# Sources
#   [C] Google Cloud TPU documentation
#   [J] JAX, jax/_src/tpu_info.py at 046c7bd
#   [B] "How to Scale Your Model", tpus.md at 0819a7d
# The array's size and the vector lanes are those of TPU v3 [J]. Its guesses are inherited.
format_version: 1
extends: tpuv3-core
name: tpuv5e
description: A TPU v5e chip of one core with four 128x128 arrays
cores: 1                  # [J]
clock: 1500MHz            # [B]
array:
  count: 4                # [J]; 197 TFLOP/s, as in [C]
  rates:
    int8: 2               # guess: twice bf16
vector:
  alus: 4                 # [B]
scratchpad:
  size: 128MiB            # [J]
dram:
  standard: hbm2e         # guess
  channels: 16            # gives the 819 GB/s of [C]
  clock: null             # the standard's
  capacity: 16GiB         # [C]
links:
  bandwidth: 50GB/s       # [C]: 400 GB/s over four links, both ways; [B] has 45 GB/s
  dimensions: 2           # [C]
  wraparound: 16          # [B]
xla:                      # guesses: as fitted for TPU v6e, whose scratchpad is as large
  tensor_share: 0.75
  tile_size: 4MiB
  score_passes: 4
technology:
  node_nm: 5              # guess
