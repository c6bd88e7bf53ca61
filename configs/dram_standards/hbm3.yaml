# Source: Ramulator 2.1 (CMU-SAFARI/ramulator2, c5b1c3a), HBM3_16Gb_8hi at HBM3_6400Mbps. Its two
# stack IDs are folded into the bank groups, and the activate command's further half cycle is left out.
description: One 32-bit HBM3 pseudo-channel at 6.4 Gb/s a pin; a stack has 32
clock: 1600MHz
burst: 32B
row: 1KiB
bank_groups: 8
banks_per_group: 4
burst_cycles: 2
timing:  # in cycles of `clock`
  cl: 20
  cwl: 10
  rcd_read: 31
  rcd_write: 15
  rp: 26
  ras: 45
  rtp: 9
  wr: 33
  rtw: 20
  wtr_s: 7
  wtr_l: 10
  rrd_s: 4
  rrd_l: 5
  faw: 24
  rfc: 560
  refi: 6240
# docs/reference/energy.md has the sources of these two.
bit_energy: 3.2pJ
interface_mm2: 0.63
