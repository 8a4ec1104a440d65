"""Watching the training: numerics, replicas, data and step times."""
