"""The REST routes for accounts, activation and the schema."""
