"""One attempt of a run, from its resume to its end, and the API for a plain loop."""
