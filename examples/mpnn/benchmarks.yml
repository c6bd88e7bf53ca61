format_version: 1

generated_options: &generated_options
  data:
    throughput: {regexp: '^throughput: (\S+) samples/sec'}
    loss: {regexp: '^loss: (\S+)', reduction_type: final}
  output:
    - [Graphs/s, throughput]
    - [Loss, loss]
  timeout: 1800

networks:
  <<: *generated_options
  description: Each network on one chip, with each way to gather and scatter.
  parameters:
    way: auto,grouped,dense
    model: graph_isomorphism,interaction_network,graph_network
  cmd: >-
    python3 run_training.py --model={model} --gather_scatter={way} --generated_data --epochs=1
    --micro_batch_size=32 --n_nodes_per_pack=96 --n_edges_per_pack=200 --n_graphs_per_pack=4
    --nodo_validation --nodo_test

replicas:
  <<: *generated_options
  description: GIN on a ring of chips, in packs with padding.
  parameters:
    replicas: 1,2,4
  cmd: >-
    python3 run_training.py --replicas={replicas} --generated_data --epochs=1
    --nodo_validation --nodo_test
