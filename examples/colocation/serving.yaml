# One core serves both. Images are urgent, and interrupt BERT at its next layer boundary.
#   npucc colocate examples/colocation/serving.yaml --no-weights
config: tpuv3-core
time_slicing: priority
tenants:
  - name: camera
    model: resnet18
    requests: 100
    arrivals: {poisson: 1000/s}
    batching: {max_size: 4, max_wait: 200us}
    deadline: 2ms
    priority: 1
  - name: documents
    model: bert-base
    seq: 256
    requests: 20
    arrivals: closed
