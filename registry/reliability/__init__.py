"""Reliability metrics and advice, worked out from the records with `trainkeep.reliability`."""
