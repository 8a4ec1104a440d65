"""Callbacks for training frameworks. Each drives a `trainkeep.training.job.Job`."""
