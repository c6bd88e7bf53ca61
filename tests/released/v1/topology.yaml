format_version: 1
kind: ring
chips: 2
link: {bandwidth: 50GB/s, latency: 1us}
