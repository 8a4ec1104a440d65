"""`trainkeep run`: wrapping a trainer that does not use the library."""
