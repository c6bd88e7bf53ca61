format_version: 1
extends: tpuv3-core
name: tpuv3
description: A TPU v3 chip of two cores that share 32 HBM2 channels
cores: 2                  # JAX, jax/_src/tpu_info.py at 046c7bd
dram:
  channels: 32            # twice one core's: 962.56 GB/s, where Google states 900 GB/s
  capacity: 32GiB         # Google Cloud TPU documentation
links:
  bandwidth: 100GB/s      # "How to Scale Your Model", tpus.md at 0819a7d
  dimensions: 2           # Google Cloud TPU documentation
  wraparound: 32          # guess: only the whole pod of 32x32 closes
