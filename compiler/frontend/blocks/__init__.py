"""Export one of a model's equal blocks, and copy it for the others.

`finding` picks the modules that are worth trying. `recording` runs every one of them and notes its
calls into PyTorch, with results from `shapes`. Only distinct recordings are traced, as the bodies
of the operators in `markers`. `shrinking` keeps the other blocks out of the decomposition, and
`copying` then writes out the whole graph.
"""
