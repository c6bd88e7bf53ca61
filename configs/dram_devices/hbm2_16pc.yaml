# A stack of 16 independent HBM2 pseudo-channels, interleaved every 128 bytes.
# Set up like the Ramulator 2.1 runs in tools/studies/validation/dram_cases.yaml.
model: banked
standard: hbm2-pc
channels: 16
capacity: 8GiB
address_map: bank_group-channel-column-bank-row
interleave: 32B
hash_channels: false
hash_banks: false
queue_bursts: 32
protect_row_hits: false
write_low: 0.2
starvation_limit: 1s  # Ramulator has none
