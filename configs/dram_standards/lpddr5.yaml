# Source R: Ramulator 2.1 (CMU-SAFARI/ramulator2, c5b1c3a), LPDDR5_16Gb_x16 at LPDDR5_6400.
description: One 16-bit LPDDR5-6400 channel in bank-group mode
clock: 800MHz            # R, the command clock
burst: 32B               # R
row: 2KiB                # R
bank_groups: 4           # R
banks_per_group: 4       # R
burst_cycles: 2          # R nBL_min, nCCDS
timing:                  # in cycles of `clock`
  cl: 17                 # R nCL
  cwl: 9                 # R nCWL
  rcd_read: 15           # R nRCD
  rcd_write: 15          # R nRCD
  rp: 15                 # R nRP
  ras: 34                # R nRAS
  rtp: 8                 # R nRTP
  wr: 28                 # R nWR
  rtw: 12                # R read to write
  wtr_s: 5               # R nWTRS
  wtr_l: 12              # R write to read in a group (23), less nCWL and one burst
  rrd_s: 4               # R nRRDS
  rrd_l: 4               # R nRRDL
  faw: 16                # R nFAW
  rfc: 224               # R nRFC
  refi: 3125             # R nREFI
# docs/reference/energy.md has the sources of these two.
bit_energy: 5pJ
interface_mm2: 1
