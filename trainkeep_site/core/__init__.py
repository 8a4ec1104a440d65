"""The lowest app: configuration, jobs, locks, masking and the base of the API."""
