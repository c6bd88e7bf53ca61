# Source R: Ramulator 2.1 (CMU-SAFARI/ramulator2, c5b1c3a), HBM2_4Gb at HBM2_2000Mbps.
description: One 128-bit HBM2 channel, its two pseudo-channels driven in lockstep
clock: 1000MHz           # R
burst: 64B               # R, two pseudo-channels
row: 2KiB                # R, two pseudo-channels
bank_groups: 4           # R
banks_per_group: 4       # R
burst_cycles: 2          # R nBL, nCCDS
pseudo_channels: 2       # R
timing:                  # in cycles of `clock`
  cl: 14                 # R nCL
  cwl: 5                 # R nCWL
  rcd_read: 15           # R nRCDRD, plus the second cycle of the activate command
  rcd_write: 13          # R nRCDWR, likewise
  rp: 13                 # R nRP, less that cycle
  ras: 35                # R nRAS, plus that cycle
  rtp: 5                 # R nRTPL
  wr: 16                 # R nWR
  rtw: 13                # R read to write
  wtr_s: 6               # R nWTRS
  wtr_l: 8               # R nWTRL
  rrd_s: 4               # R nRRDS
  rrd_l: 4               # R nRRDL
  faw: 15                # R nFAW
  rfc: 260               # R nRFC
  refi: 3900             # R nREFI
# docs/reference/energy.md has the sources of these two.
bit_energy: 3.48pJ
interface_mm2: 2.07
