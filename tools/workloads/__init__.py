"""Making a `Workload` from a model: for inference, a training step or a language model's step."""
