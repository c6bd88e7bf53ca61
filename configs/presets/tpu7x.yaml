# Sources
#   [C] Google Cloud TPU documentation
#   [J] JAX, jax/_src/tpu_info.py at 046c7bd
#   [M] The measurements marked as fitted in tools/studies/validation/data/tpu7x.csv
# The arrays are those of TPU v6e [J]. Its guesses and its values under `xla` are inherited.
format_version: 1
extends: tpuv6e
name: tpu7x
description: A TPU7x (Ironwood) chip of two cores with two 256x256 arrays each
cores: 2                  # [J]; software sees them as two devices
clock: 2200MHz            # inferred: it gives the 2,307 TFLOP/s of [C]
launch_cycles: 1300       # fitted to [M]: the smallest GEMM takes 1.6 microseconds
array:
  efficiency: 0.83        # fitted to [M]: a core reaches 956 TFLOP/s
  rates:
    fp8: 4                # [C]: 4,614 TFLOP/s
    int8: null            # [J]
scratchpad:
  size: 64MiB             # [J]
  bytes_per_cycle: 32768  # guess: enough to feed both arrays in fp8
dma:
  in_flight: 4MiB         # guess: keeps all channels busy
network:
  chiplets: 2             # [C]
  link_bytes_per_cycle: 4096  # guess: one core can take all of the DRAM's rate
dram:
  standard: hbm3e         # [C]
  channels: 256           # guess: eight stacks
  clock: 1802MHz          # gives the 7,380 GB/s of [C]
  capacity: 192GiB        # [C]
  queue_bursts: 512       # fitted to [M]: a copy reaches 87% of the peak, so the bus seldom turns
links:
  bandwidth: 90GB/s       # fitted to [M]; [C] states 100 GB/s
  dimensions: 3           # [C]
  wraparound: 4           # guess: as TPU v5p
technology:
  node_nm: 3              # guess
fitted:
  keys: [launch_cycles, array.efficiency, dram.queue_bursts, links.bandwidth]
  to: kernels measured on a TPU7x
