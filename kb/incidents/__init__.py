"""Everything that writes an incident. The API, the pages, the workers and the importers call it."""

from kb.incidents.creating import create_incident
from kb.incidents.editing import (
    EditConflict,
    clear_nodes,
    confirm_incident,
    dismiss_incident,
    restore_incident,
    stamp_now,
    stamp_progress,
    stamp_recovery,
    update_incident,
)
from kb.incidents.evidence import add_file, add_link, add_log, add_reference
from kb.incidents.history import PastIncident, store_history
from kb.incidents.listing import list_incidents
from kb.incidents.merging import merge_incidents, previewed_merge
from kb.incidents.parting import split_incident, undo_merge
from kb.incidents.reports import find_incident, report_fault
from kb.incidents.rules import warnings_for
from kb.incidents.timeline import add_comment, add_note

__all__ = [
    "EditConflict",
    "PastIncident",
    "add_comment",
    "add_file",
    "add_link",
    "add_log",
    "add_note",
    "add_reference",
    "clear_nodes",
    "confirm_incident",
    "create_incident",
    "dismiss_incident",
    "find_incident",
    "list_incidents",
    "merge_incidents",
    "previewed_merge",
    "report_fault",
    "restore_incident",
    "split_incident",
    "stamp_now",
    "stamp_progress",
    "stamp_recovery",
    "store_history",
    "undo_merge",
    "update_incident",
    "warnings_for",
]
