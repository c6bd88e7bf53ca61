"""Message-passing networks, their graphs, and the packing of graphs into fixed shapes."""
