"""Aliases: names such as `best` and `release` that only ever give a safe checkpoint."""
