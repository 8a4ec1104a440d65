"""Saving a training state, registering it, and choosing one to load."""
