"""Language models as prefill and decode steps around a cache of keys and values."""
