"""The check of a real resume against the witness of its checkpoint."""
