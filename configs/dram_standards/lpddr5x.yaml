# Source: two public derivatives of Ramulator 2.1 that agree, one of which names JESD209-5C.
# rtw, wtr_l, rfc and refi are inferred by the rules behind lpddr5.yaml.
description: One 16-bit LPDDR5X-8533 channel in bank-group mode
clock: 1066MHz
burst: 32B
row: 2KiB
bank_groups: 4
banks_per_group: 4
burst_cycles: 2
timing:  # in cycles of `clock`
  cl: 23
  cwl: 12
  rcd_read: 20
  rcd_write: 9
  rp: 20
  ras: 45
  rtp: 8
  wr: 37
  rtw: 15
  wtr_s: 7
  wtr_l: 15
  rrd_s: 4
  rrd_l: 4
  faw: 16
  rfc: 299
  refi: 4164
# docs/reference/energy.md has the sources of these two.
bit_energy: 5pJ
interface_mm2: 1
