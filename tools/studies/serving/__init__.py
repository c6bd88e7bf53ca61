"""Serving a language model to a stream of requests, as vLLM does."""
