# Sources
#   [I] tenstorrent/tt-isa-documentation at 39304719
#   [G] tenstorrent/tt-metal, tech_reports/GEMM_FLOPS at a950cbd0
#   [M] The measurements marked as fitted in tools/studies/validation/data/wormhole.csv
# The real engine multiplies blocks of 8x16 by 16x16. An array of the same rate stands in for it.
format_version: 1
extends: edge
name: wormhole
description: A Tenstorrent Wormhole's 8x8 cores on a torus with multicast, at the fidelity HiFi2
cores: 64                 # [G]; chips have up to 80 [I]
clock: 1GHz               # [I]
launch_cycles: 2000       # guess
barrier_cycles: 200       # guess: a write across the grid and back
array:
  rows: 32                # [G]: two tiles of 32x32 are multiplied in 32 cycles
  cols: 32
  rates:
    fp32: 0.25            # guess
    int8: 2               # guess: as the lowest fidelity
    fp8: 2                # guess: likewise
  efficiency: 0.62        # fitted to [M]
vector:
  lanes: 32               # guess
scratchpad:
  size: 1464KiB           # [I]
network:
  topology: torus         # [I], which has two that run in opposite directions
  shape: 8x8
  multicast: true         # [I]
  latency_cycles: 9       # [I]
  link_bytes_per_cycle: 32  # [I]
dram:
  standard: gddr6         # [I]
  channels: 12            # [I]
  clock: 1500MHz          # gives the 288 GB/s of [I]
  capacity: 12GiB         # [I]
links:
  bandwidth: 50GB/s       # [I]: sixteen links of 100 Gb/s, taken as four to each neighbour
  dimensions: 2           # guess
technology:
  node_nm: 12             # guess
fitted:
  keys: [array.efficiency]
  to: GEMMs measured on a Wormhole
