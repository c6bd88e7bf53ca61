"""The one quantisation pass, which gives the operands of a graph's products their formats."""
