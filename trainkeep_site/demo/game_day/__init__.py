"""A game day against a training job that exists only for it."""
