description: Sixty-four chips in a cube whose opposite faces are joined
kind: torus
shape: [4, 4, 4]
link: {bandwidth: 50GB/s, latency: 1us}
nics: {count: 16, bandwidth: 100Gb/s}
