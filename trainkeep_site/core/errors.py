"""Errors that services raise beside Django's ValidationError."""

from trainkeep.errors import TrainkeepError


class Conflict(TrainkeepError):
    """The request is well formed but contradicts what is stored. The API answers 409."""
