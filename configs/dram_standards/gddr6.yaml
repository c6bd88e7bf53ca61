# Source: Ramulator 2.1 (CMU-SAFARI/ramulator2, c5b1c3a), GDDR6_8Gb_x16 at GDDR6_14000_1350mV_double.
description: One 16-bit GDDR6 channel at 14 Gb/s a pin; a device has two
clock: 1750MHz
burst: 32B
row: 2KiB
bank_groups: 4
banks_per_group: 4
burst_cycles: 2
timing:  # in cycles of `clock`
  cl: 24
  cwl: 6
  rcd_read: 27
  rcd_write: 16
  rp: 27
  ras: 53
  rtp: 4
  wr: 27
  rtw: 25
  wtr_s: 9
  wtr_l: 11
  rrd_s: 8
  rrd_l: 8
  faw: 29
  rfc: 211
  refi: 3333
# docs/reference/energy.md has the sources of these two.
bit_energy: 6.5pJ
interface_mm2: 1.5
