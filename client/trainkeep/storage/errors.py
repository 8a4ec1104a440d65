"""Storage errors.

They are separate classes because each implies something different about the data.
"""

from trainkeep.errors import TrainkeepError


class StorageError(TrainkeepError):
    """Base of the errors below; raised itself for a URI that makes no sense."""


class NotFound(StorageError):
    """The storage answered, and the thing is not there."""


class Unreachable(StorageError):
    """The storage is down, unmounted, throttled or denies access. Says nothing about the bytes."""


class OutsideRoots(StorageError):
    """The location, or the target of a link, lies outside every storage root."""


class Changed(StorageError):
    """The file was written to or replaced while it was being read."""
