# One LPDDR5-6400 channel.
# Set up like the Ramulator 2.1 runs in tools/studies/validation/dram_cases.yaml.
model: banked
standard: lpddr5
channels: 1
capacity: 2GiB
address_map: bank_group-channel-column-bank-row
interleave: 32B
hash_channels: false
hash_banks: false
queue_bursts: 32
protect_row_hits: false
write_low: 0.2
starvation_limit: 1s  # Ramulator has none
