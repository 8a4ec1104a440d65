"""A game day on one machine, against a training job that exists only for it."""
