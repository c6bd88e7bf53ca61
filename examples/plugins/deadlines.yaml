config: edge
time_slicing: edf
tenants:
  - {name: control, model: "gemm:64x256x256", cores: [0], requests: 40, arrivals: {every: 50us}, deadline: 35us}
  - {name: camera, model: "gemm:256x256x256", cores: [0], requests: 20, arrivals: {every: 100us}, deadline: 60us}
  - {name: logs, model: "gemm:256x256x256", cores: [0], requests: 20, arrivals: {every: 100us}, deadline: 2ms}
  - {name: backup, model: "gemm:256x256x256", cores: [0], requests: 20, arrivals: {every: 100us}, deadline: 2ms}
