# Sources
#   [C] Google Cloud TPU documentation
#   [J] JAX, jax/_src/tpu_info.py at 046c7bd
#   [B] "How to Scale Your Model", tpus.md at 0819a7d
# The arrays and the vector unit are those of TPU v5e [J, B]. Its guesses are inherited.
format_version: 1
extends: tpuv5e
name: tpuv5p
description: A TPU v5p chip of two cores with four 128x128 arrays each
cores: 2                  # [J]
clock: 1750MHz            # inferred: it gives the 459 TFLOP/s of [C]
scratchpad:
  size: 64MiB             # [J]
dma:
  in_flight: 1MiB         # guess: keeps all channels busy
dram:
  channels: 48            # guess: six stacks
  clock: 1800MHz          # gives the 2,765 GB/s of [C]
  capacity: 95GiB         # [C]
links:
  bandwidth: 100GB/s      # [C]: 1,200 GB/s over six links, both ways; [B] has 90 GB/s
  dimensions: 3           # [C]
  wraparound: 4           # [B]
