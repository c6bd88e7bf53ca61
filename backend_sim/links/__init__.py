"""The links between chips, and the collectives that run on them."""
