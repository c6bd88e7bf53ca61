format_version: 1
extends: gddr6
row: 4KiB
timing: {rfc: 420}
