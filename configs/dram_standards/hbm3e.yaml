# Inferred: hbm3's times in nanoseconds at 9.6 Gb/s a pin, rounded up to cycles (refi down).
description: One 32-bit HBM3E pseudo-channel at 9.6 Gb/s a pin; a stack has 32
clock: 2400MHz
burst: 32B
row: 1KiB
bank_groups: 8
banks_per_group: 4
burst_cycles: 2
timing:  # in cycles of `clock`
  cl: 30
  cwl: 15
  rcd_read: 47
  rcd_write: 23
  rp: 39
  ras: 68
  rtp: 14
  wr: 50
  rtw: 30
  wtr_s: 11
  wtr_l: 15
  rrd_s: 6
  rrd_l: 8
  faw: 36
  rfc: 840
  refi: 9360
# docs/reference/energy.md has the sources of these two.
bit_energy: 2.8pJ
interface_mm2: 0.66
