# No data sheet was consulted. Values marked H are guessed: they are hbm2's, held constant in
# nanoseconds and rounded up at the faster clock.
description: One 128-bit HBM2E channel at 3.2 Gb/s a pin
clock: 1600MHz           # TPU v5e's 819 GB/s (Google Cloud TPU docs) over 16 channels
burst: 64B               # as hbm2
row: 2KiB                # as hbm2
bank_groups: 8           # guessed: twice hbm2's banks, for twice the dies in a stack
banks_per_group: 4       # as hbm2
burst_cycles: 2          # as hbm2
pseudo_channels: 2       # as hbm2
timing:                  # in cycles of `clock`
  cl: 23                 # H
  cwl: 8                 # H
  rcd_read: 24           # H
  rcd_write: 21          # H
  rp: 21                 # H
  ras: 56                # H
  rtp: 8                 # H
  wr: 26                 # H
  rtw: 21                # H
  wtr_s: 10              # H
  wtr_l: 13              # H
  rrd_s: 4               # guessed: hbm2's in cycles
  rrd_l: 7               # H
  faw: 24                # H
  rfc: 416               # H
  refi: 6240             # H
# docs/reference/energy.md has the sources of these two.
bit_energy: 3.48pJ
interface_mm2: 2.07
