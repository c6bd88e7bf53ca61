# The wiring is that of the machines in PyTorch's DDP benchmark (benchmarks/distributed/ddp).
# Speeds are NCCL's planning values (topo.h), and latencies those of its Simple protocol (tuning.cc).
description: Eight V100s in a cube of NVLinks, with four InfiniBand ports
kind: matrix
matrix: |
       GPU0 GPU1 GPU2 GPU3 GPU4 GPU5 GPU6 GPU7 NIC0 NIC1 NIC2 NIC3
  GPU0 X    NV1  NV1  NV2  NV2  SYS  SYS  SYS  PIX  PHB  SYS  SYS
  GPU1 NV1  X    NV2  NV1  SYS  NV2  SYS  SYS  PIX  PHB  SYS  SYS
  GPU2 NV1  NV2  X    NV2  SYS  SYS  NV1  SYS  PHB  PIX  SYS  SYS
  GPU3 NV2  NV1  NV2  X    SYS  SYS  SYS  NV1  PHB  PIX  SYS  SYS
  GPU4 NV2  SYS  SYS  SYS  X    NV1  NV1  NV2  SYS  SYS  PIX  PHB
  GPU5 SYS  NV2  SYS  SYS  NV1  X    NV2  NV1  SYS  SYS  PIX  PHB
  GPU6 SYS  SYS  NV1  SYS  NV1  NV2  X    NV2  SYS  SYS  PHB  PIX
  GPU7 SYS  SYS  SYS  NV1  NV2  NV1  NV2  X    SYS  SYS  PHB  PIX
link: {bandwidth: 20GB/s, latency: 3.4us}
pcie: {bandwidth: 12GB/s, latency: 5.7us}
sockets: {bandwidth: 6GB/s, latency: 0s}
machines: 2
nics: {bandwidth: 12GB/s, latency: 9.6us}
issue_time: 28us  # PyTorch's hook and copy for each gradient
fitted:
  keys: [issue_time]
  to: PyTorch's DDP benchmark on V100s
