# ResNet-18 beside BERT-base, a core each, on all of the chip's DRAM.
#   npucc colocate examples/colocation/scenario.yaml --no-weights --plot chart.svg
config: tpuv3
alone: tpuv3-core   # the baseline is half the chip
repeat: true        # the shorter tenant goes on until the longer one ends
tenants:
  - {name: vision, model: resnet18, batch: 8, cores: [0]}
  - {name: language, model: bert-base, batch: 4, seq: 512, cores: [1]}
