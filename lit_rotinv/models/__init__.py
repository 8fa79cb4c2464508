"""Architectures as plain modules, by name, and their checkpoints."""
