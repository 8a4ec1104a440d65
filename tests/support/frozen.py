"""A fork server imports this last, so that no fork's garbage collection copies all its memory."""

import gc

gc.freeze()
