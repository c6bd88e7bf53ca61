"""The hardware schema and its presets."""
