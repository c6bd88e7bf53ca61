# Sources
#   [C] Google Cloud TPU documentation
#   [J] JAX, jax/_src/tpu_info.py at 046c7bd
#   [S] PyTorchSim, experiments/tpu_validation/configs/tpuv6e_mxu.yml at 03803e3
#   [M] The measurements marked as fitted in tools/studies/validation/data/tpuv6e_*.csv
# The vector lanes and scratchpad are those of TPU v5e [J]. Its guesses are inherited.
format_version: 1
extends: tpuv5e
name: tpuv6e
description: A TPU v6e chip of one core with two 256x256 arrays
clock: 1751MHz            # guess, as in [S]; it is not published, so compare in seconds
launch_cycles: 1900       # fitted to [M]: the smallest GEMM takes 2.0 microseconds
array:
  rows: 256               # [J]
  cols: 256               # [J]
  count: 2                # [J]
  rates:
    fp32: 2               # assumed equal to bf16, as on the other TPU presets
    bf16: 2               # [S]: two rows enter in a cycle, which gives the 918 TFLOP/s of [C]
    fp16: 2               # assumed, so that every dtype can be studied
    int8: 4               # guess: twice bf16
  efficiency: 0.9         # fitted to [M]: the best rate measured is 830 TFLOP/s
vector:
  alus: 4                 # guess: as TPU v5e
scratchpad:
  bytes_per_cycle: 16384  # guess: enough to feed both arrays
dma:
  in_flight: 1MiB         # guess: keeps all channels busy
dram:
  channels: 32            # gives the 1,638 GB/s of [C]
  capacity: 32GiB         # [J]; [C] writes "32 GB"
links:
  bandwidth: 100GB/s      # [C]: 800 GB/s over four links, both ways
xla:
  tensor_share: 0.75      # fitted to [M]: weights of up to 96 MiB load before their product starts
  tile_size: 4MiB         # fitted to [M]
  score_passes: 4         # fitted to [M]
fitted:
  keys: [launch_cycles, array.efficiency, xla.tensor_share, xla.tile_size, xla.score_passes]
  to: layers measured on a TPU v6e
