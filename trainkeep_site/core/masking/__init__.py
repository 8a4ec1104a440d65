"""Secrets are masked before they are stored, and the writer is told."""
