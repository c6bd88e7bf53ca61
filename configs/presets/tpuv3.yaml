format_version: 1
extends: tpuv3-core
name: tpuv3
description: A TPU v3 chip of two cores that share 32 HBM2 channels
cores: 2                  # JAX, jax/_src/tpu_info.py at 046c7bd
dram:
  channels: 32            # twice one core's: 962.56 GB/s, where Google states 900 GB/s
  capacity: 32GiB         # Google Cloud TPU documentation
