# Source R: Ramulator 2.1 (CMU-SAFARI/ramulator2, c5b1c3a), DDR4_8Gb_x8 at DDR4_3200AA.
description: One 64-bit DDR4-3200 channel with one rank of x8 parts
clock: 1600MHz           # R
burst: 64B               # R
row: 8KiB                # R
bank_groups: 4           # R
banks_per_group: 4       # R
burst_cycles: 4          # R nBL, nCCDS
timing:                  # in cycles of `clock`
  cl: 22                 # R nCL
  cwl: 16                # R nCWL
  rcd_read: 22           # R nRCD
  rcd_write: 22          # R nRCD
  rp: 22                 # R nRP
  ras: 52                # R nRAS
  rtp: 12                # R nRTP
  wr: 24                 # R nWR
  rtw: 12                # R read to write
  wtr_s: 4               # R nWTRS
  wtr_l: 12              # R nWTRL
  rrd_s: 4               # R nRRDS
  rrd_l: 8               # R nRRDL
  faw: 34                # R nFAW
  rfc: 576               # R nRFC
  refi: 12480            # R nREFI
# docs/reference/energy.md has the sources of these two.
bit_energy: 20.3pJ
interface_mm2: 4.9
