# One DDR4-3200 channel.
# Set up like the Ramulator 2.1 runs in tools/studies/validation/dram_cases.yaml.
model: banked
standard: ddr4
channels: 1
capacity: 8GiB
address_map: bank_group-channel-column-bank-row
interleave: 64B
hash_channels: false
hash_banks: false
queue_bursts: 32
protect_row_hits: false
write_low: 0.2
starvation_limit: 1s  # Ramulator has none
