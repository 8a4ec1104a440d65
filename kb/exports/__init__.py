"""What leaves as a file: incident tables, postmortems and evidence packs."""
