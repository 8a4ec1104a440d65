"""Retention: a plan for every run, and deletion only where an operator turned it on."""
