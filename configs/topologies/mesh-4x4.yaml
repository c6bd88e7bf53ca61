description: Sixteen chips in a grid
kind: mesh
shape: [4, 4]
link: {bandwidth: 50GB/s, latency: 1us}
nics: {count: 4, bandwidth: 100Gb/s}
