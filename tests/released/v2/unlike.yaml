format_version: 1
extends: edge
cores: 6
kinds:
  - {name: little, cores: 2, clock: 800MHz, array: {rows: 4, cols: 4}, scratchpad: {size: 64KiB}}
network: {topology: torus, shape: 2x3, multicast: true}
