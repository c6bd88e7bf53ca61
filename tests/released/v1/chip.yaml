format_version: 1
name: tpuv4
description: A TPU v4 chip of two cores with four 128x128 arrays each, and 128 MiB of shared memory
cores: 2
clock: 1.05GHz
launch_cycles: 1000
barrier_cycles: 100
queue_depth: 16
array:
  rows: 128
  cols: 128
  count: 4
  dataflow: ws
  overlap_loads: true
  rates:
    fp32: 1.0
    bf16: 1.0
    fp16: 1.0
    int8: 1.0
  efficiency: 1.0
vector:
  lanes: 1024
  alus: 2
  latency_cycles: 8
  costs:
    simple: 1.0
    multiply: 1.0
    divide: 4.0
    transcendental: 4.0
    cross_lane: 2.0
    transpose: 2.0
scratchpad:
  size: 16MiB
  bytes_per_cycle: 8192
shared_memory:
  size: 128MiB
  bytes_per_cycle: 4096.0
  latency_cycles: 32
dma:
  issue_cycles: 16
  in_flight: 512KiB
network:
  topology: crossbar
  latency_cycles: 10
  link_bytes_per_cycle: 4096.0
  chiplets: 1
dram:
  model: banked
  standard: hbm2
  channels: 32
  clock: 1.2GHz
  capacity: 32GiB
  controller_latency: 80ns
  address_map: channel-bank_group-column-bank-row
  interleave: 1KiB
  hash_channels: true
  hash_banks: true
  queue_bursts: 128
  run_bursts: 32
  protect_row_hits: true
  write_high: 0.8
  write_low: 0.0
  starvation_limit: 500ns
energy:
  mac:
    fp32: 1.69pJ
    bf16: 0.59pJ
    fp16: 0.72pJ
    int8: 0.1pJ
  vector_op: 0.845pJ
  scratchpad_byte: 1.75pJ
  shared_byte: 1.75pJ
  network_byte: 2pJ
  dram_activation: 909pJ
  dram_bit: 3.48pJ
  static_per_core: 45W
area:
  pe_mm2: 0.0006
  alu_mm2: 0.004
  sram_mib_mm2: 0.85
  channel_mm2: 1.5
xla:
  tensor_share: 0.0
  tile_size: 1.5MiB
  score_passes: 3
