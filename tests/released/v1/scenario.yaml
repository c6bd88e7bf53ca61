format_version: 1
config: tpuv3
tenants:
  - {name: first, model: "gemm:8x16x8", cores: [0], requests: 2, arrivals: {every: 5us}}
  - {name: second, model: "gemm:16x8x8", cores: [1]}
