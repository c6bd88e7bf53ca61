# Source [G]: the default configuration in ucb-bar/gemmini, Configs.scala at 8c3f992.
# [M] is the measurements marked as fitted in tools/studies/validation/data/gemmini.csv.
# [G] sets no clock or DRAM, and has no general vector unit: the host core stands in for one.
format_version: 1
name: gemmini
description: Gemmini's default 16x16 int8 array, with its host core as a narrow vector unit
cores: 1                  # [G]
clock: 1GHz               # guess
launch_cycles: 100        # guess
barrier_cycles: 20        # guess
queue_depth: 8            # guess
array:
  rows: 16                # [G]
  cols: 16                # [G]
  count: 1                # [G]
  dataflow: ws            # [G], which has os too
  overlap_loads: true     # guess
  rates:
    int8: 1               # [G]: int8 inputs, int32 sums
vector:                   # guesses
  lanes: 4
  alus: 1
  latency_cycles: 4
  costs:
    simple: 1
    multiply: 1
    divide: 8
    transcendental: 16
    cross_lane: 1
    transpose: 1
scratchpad:
  size: 320KiB            # [G]: 256 KiB and the accumulator's 64 KiB, modelled as one memory
  bytes_per_cycle: 128    # guess: a row of each input and of sums
dma:
  issue_cycles: 4         # guess
  in_flight: 1KiB         # [G]: 16 requests of 64 bytes
network:
  topology: crossbar      # guess
  latency_cycles: 2       # guess
  link_bytes_per_cycle: 16  # [G]: a 128-bit bus
dram:                     # guesses
  model: banked
  standard: ddr4
  channels: 1
  capacity: 8GiB
  controller_latency: 190ns  # fitted to [M], whose requests pass two caches on the way
xla:
  tile_size: 32KiB        # [G]: half of the accumulator, so that two tiles of sums fit
fitted:
  keys: [dram.controller_latency]
  to: layers measured on Gemmini's RTL
technology:
  node_nm: 22             # Genc et al., "Gemmini", DAC 2021
  static_per_mm2: 15mW    # guess: a process of low leakage
