"""The server's side of `trainkeep supervise`: what it asks, and the decisions that it reports."""
