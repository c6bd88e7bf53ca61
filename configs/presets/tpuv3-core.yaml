# Sources
#   [P] Jouppi et al., "A Domain-Specific Supercomputer for Training Deep Neural Networks", CACM 2020
#   [J] JAX, jax/_src/tpu_info.py at 046c7bd
#   [B] "How to Scale Your Model", tpus.md at 0819a7d
#   [S] The machine that PyTorchSim compares with its TPU v3 measurements (8faa1088)
format_version: 1
name: tpuv3-core
description: One TPU v3 core with 16 HBM2 channels
cores: 1
clock: 940MHz             # [P]
launch_cycles: 1000       # guess: the smallest GEMM measured in [S] suggests 1,000 to 1,500
barrier_cycles: 100       # guess
queue_depth: 16           # guess
array:
  rows: 128               # [P]
  cols: 128               # [P]
  count: 2                # [P]
  dataflow: ws            # [S]
  overlap_loads: true     # guess: convolutions measured in [S] reach over 90% of peak
  rates:
    fp32: 1               # assumed, as in [S]; the real array multiplies 16-bit inputs [P]
    bf16: 1               # [P]: 123 TFLOP/s for two cores
    fp16: 1               # assumed, so that every dtype can be studied
    int8: 1               # assumed, likewise
vector:
  lanes: 1024             # [J]: 128 lanes of 8 sublanes
  alus: 2                 # [P]
  latency_cycles: 8       # guess
  costs:                  # guesses
    simple: 1
    multiply: 1
    divide: 4
    transcendental: 4
    cross_lane: 2
    transpose: 2
scratchpad:
  size: 16MiB             # [J]
  bytes_per_cycle: 8192   # guess: two vector registers of 128 x 8 x 32 bits
dma:
  issue_cycles: 16        # guess
  in_flight: 512KiB       # guess: keeps a whole chip's channels busy
network:                  # guesses
  topology: crossbar
  latency_cycles: 10
  link_bytes_per_cycle: 2048  # twice the rate of a whole chip's DRAM
dram:
  model: banked
  standard: hbm2          # [S]
  channels: 16            # [S]
  clock: 940MHz           # [S]: 32 bytes per channel and core cycle, 481.28 GB/s in all
  capacity: 16GiB         # half of the chip's 32 GiB (Google Cloud TPU documentation)
  interleave: 1KiB        # guess
  controller_latency: 80ns  # guess
links:
  bandwidth: 50GB/s       # half of the chip's 100 GB/s [B], as with its DRAM
  latency: 1us            # [B]
technology:
  node_nm: 16             # [P]
xla:
  tensor_share: 0         # fitted to [S]: even the smallest norm measured goes through DRAM
  tile_size: 1536KiB      # fitted to the GEMMs and BERT blocks of [S]
  score_passes: 3         # fitted to the attention of [S]
fitted:
  keys: [xla.tensor_share, xla.tile_size, xla.score_passes]
  to: layers that XLA compiled for a TPU v3
