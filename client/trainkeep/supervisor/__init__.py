"""`trainkeep supervise`: bringing a job back after a fault, with nobody awake."""
