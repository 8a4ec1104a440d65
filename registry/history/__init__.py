"""Stores what `registry.rules` derives from the recorded facts, and walks a lineage."""
