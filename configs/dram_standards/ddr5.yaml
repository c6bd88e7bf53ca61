# Source: Ramulator 2.1 (CMU-SAFARI/ramulator2, c5b1c3a), DDR5_16Gb_x8 at DDR5_4800AN. Within a bank
# group it spaces reads by 12 cycles and writes by 48, where this model spaces both by 16.
description: One 32-bit DDR5-4800 subchannel, half a DIMM, with one rank
clock: 2400MHz
burst: 64B
row: 4KiB
bank_groups: 8
banks_per_group: 4
burst_cycles: 8
timing:  # in cycles of `clock`
  cl: 34
  cwl: 32
  rcd_read: 34
  rcd_write: 34
  rp: 34
  ras: 77
  rtp: 18
  wr: 72
  rtw: 14
  wtr_s: 6
  wtr_l: 24
  rrd_s: 8
  rrd_l: 12
  faw: 48
  rfc: 710
  refi: 9375
# docs/reference/energy.md has the sources of these two.
bit_energy: 8pJ
interface_mm2: 2.45
