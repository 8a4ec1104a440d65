"""Fleets and nodes: their inventory, their states, their budgets and their commands."""
