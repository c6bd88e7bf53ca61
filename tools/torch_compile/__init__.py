"""`torch.compile(module, backend="npucc")`, and the report of what it ran."""
