"""Slurm as a witness: its accounting corrects attempts, and its node events are outages."""
