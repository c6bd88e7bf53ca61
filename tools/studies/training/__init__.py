"""Running many steps of a compiled training step."""
