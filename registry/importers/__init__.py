"""Import a file, all of it or none, and undo that. The command, the API and the pages call this."""

from kb.importers.base import MAX_FILE_BYTES, Options, Outcome
from registry.importers.formats import FORMATS, Format
from registry.importers.running import import_file, new_import
from registry.importers.submitting import list_imports, submit, undo_import

__all__ = [
    "FORMATS",
    "MAX_FILE_BYTES",
    "Format",
    "Options",
    "Outcome",
    "import_file",
    "list_imports",
    "new_import",
    "submit",
    "undo_import",
]
