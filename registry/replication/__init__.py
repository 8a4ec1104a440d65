"""Copying a run's checkpoints on to S3, as its policy asks."""
