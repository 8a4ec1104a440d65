"""Checkpoints and their copies: registering them, their status and their pins."""
