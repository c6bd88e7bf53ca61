# No real chip. The array, clock, scratchpad size and DRAM channels define the preset;
# the other values are guesses that suit them.
format_version: 1
name: edge
description: A small edge NPU with one 32x32 array and four LPDDR5 channels
cores: 1
clock: 1GHz
launch_cycles: 200        # guess
barrier_cycles: 20        # guess
queue_depth: 8            # guess
array:
  rows: 32
  cols: 32
  count: 1
  dataflow: ws            # guess
  overlap_loads: true     # guess
  rates:                  # assumed equal, so that every dtype can be studied
    fp32: 1
    bf16: 1
    fp16: 1
    int8: 1
vector:                   # guesses
  lanes: 64
  alus: 1
  latency_cycles: 4
  costs:
    simple: 1
    multiply: 1
    divide: 4
    transcendental: 4
    cross_lane: 2
    transpose: 2
scratchpad:
  size: 2MiB
  bytes_per_cycle: 512    # guess: two fp32 operands for every lane
dma:
  issue_cycles: 8         # guess
  in_flight: 32KiB        # guess: covers the DRAM's latency at its full rate
network:                  # guesses
  topology: crossbar
  latency_cycles: 4
  link_bytes_per_cycle: 256  # five times the DRAM's rate
dram:
  model: banked
  standard: lpddr5
  channels: 4             # 12.8 GB/s each, 51.2 GB/s in all
  capacity: 8GiB          # guess
  interleave: 512B        # guess
  controller_latency: 50ns  # guess
technology:
  static_per_mm2: 25mW    # guess: a process of low leakage
