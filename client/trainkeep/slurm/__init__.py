"""Asking Slurm about jobs and nodes, through its own commands."""
