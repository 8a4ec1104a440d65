"""Users' own log signatures, and diagnosis with them."""

from kb.signatures.diagnosing import diagnose_log, diagnose_uploads, enabled_signatures
from kb.signatures.editing import create_signature, delete_signature, update_signature
from kb.signatures.matching import Matches, matching_incidents
from kb.signatures.misses import recurring_misses, telling_line
from kb.signatures.patterns import suggest_pattern

__all__ = [
    "Matches",
    "create_signature",
    "delete_signature",
    "diagnose_log",
    "diagnose_uploads",
    "enabled_signatures",
    "matching_incidents",
    "recurring_misses",
    "suggest_pattern",
    "telling_line",
    "update_signature",
]
