# Sources
#   [P] Jouppi et al., "A Domain-Specific Supercomputer for Training Deep Neural Networks", CACM 2020
#   [J] JAX, jax/_src/tpu_info.py at 046c7bd
# The vector unit and scratchpad are those of TPU v3 [P, J]. So are the guesses, which are inherited.
format_version: 1
extends: tpuv3-core
name: tpuv2
description: A TPU v2 chip of two cores with one 128x128 array each
cores: 2                  # [J]
clock: 700MHz             # [P]
array:
  count: 1                # [J]; 46 TFLOP/s in all, as in [P]
dram:
  channels: 32            # guess: as TPU v3
  clock: 700MHz           # gives the 716 GB/s of [J]; [P] states 700 GB/s
  capacity: 16GiB         # [P]
links:
  bandwidth: 496Gb/s      # [P]
  dimensions: 2           # guess: it has four links, as TPU v3 has [P]
  wraparound: 16          # guess: only the whole pod closes
