description: Eight chips on a switch, with four NICs
kind: switch
chips: 8
link: {bandwidth: 150GB/s, latency: 2us}
nics: {count: 4, bandwidth: 100Gb/s}
