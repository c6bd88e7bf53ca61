description: Eight chips in a two-way ring
kind: ring
chips: 8
link: {bandwidth: 50GB/s, latency: 1us}
