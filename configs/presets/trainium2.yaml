# Source [N]: the architecture guides of aws-neuron/aws-neuron-sdk at 4373facf.
# The guesses are inherited from TPU v3. The scalar and general-purpose engines are left out.
format_version: 1
extends: tpuv3-core
name: trainium2
description: An AWS Trainium2 chip of eight cores with one 128x128 array each
cores: 8                  # [N]
clock: 2400MHz            # [N], of the arrays
array:
  count: 1                # [N]
  rates:
    fp32: 0.25            # [N]: 20 TFLOP/s a core
    bf16: 1               # [N]: 79 TFLOP/s
    fp16: 1               # guess: as bf16
    fp8: 2                # [N]: 158 TFLOP/s
    int8: null            # [N] gives no rate
vector:
  lanes: 128              # guess: one for each row of the array
  alus: 1                 # [N] has 256 to 512 elements a cycle at 0.96 GHz, or 102 to 205 at this clock
scratchpad:
  size: 30MiB             # [N]: 28 MiB and 2 MiB of sums, modelled as one memory
  bytes_per_cycle: 2048   # guess: enough to feed the array
dram:
  standard: hbm3          # guess
  channels: 128           # guess: four stacks
  clock: 1416MHz          # gives the 2.9 TB/s of [N]
  capacity: 96GiB         # [N]
links:
  bandwidth: 160GB/s      # guess
  dimensions: 2           # [N]: four links
technology:
  node_nm: 5              # guess
xla:                      # guesses, as nothing was measured
  tensor_share: 0
  tile_size: 1536KiB
  score_passes: 3
