"""Classifies errors by their evidence. A checkpoint may be deleted only for proven damage."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

Basis = Literal["proof", "plausibility"]

BASIS: dict[str, Basis] = {
    # A digest or a CRC shows that the bytes are not those that were written.
    "crc_mismatch": "proof",
    "digest_mismatch": "proof",
    "size_mismatch": "proof",
    # A file's structure is broken.
    "bad_header": "proof",
    "bad_json": "proof",
    "bad_pickle": "proof",
    "empty_file": "proof",
    "error_page": "proof",
    "lfs_pointer": "proof",
    "truncated": "proof",
    # Something that we expected is absent. It may lie elsewhere, or have been left out on
    # purpose, and the files that are there may be the only ones of their kind.
    "bad_manifest": "plausibility",
    "missing_file": "plausibility",
    "missing_index": "plausibility",
    "missing_index_entry": "plausibility",
    "missing_metadata": "plausibility",
    "missing_optimizer": "plausibility",
    "missing_rank": "plausibility",
    "missing_scheduler": "plausibility",
    "missing_shard": "plausibility",
    "missing_tensor": "plausibility",
    "missing_weights": "plausibility",
    # The bytes are the writer's, and what they hold looks wrong.
    "impossible_value": "plausibility",
    "inf": "plausibility",
    "nan": "plausibility",
    "negative_variance": "plausibility",
    "placeholder_tensor": "plausibility",
    "step_mismatch": "plausibility",
    "unsafe_pickle": "plausibility",
    # It differs from an earlier checkpoint in a way that training seldom explains.
    "changed_in_place": "plausibility",
    "file_vanished": "plausibility",
    "shape_changed": "plausibility",
    "stale_file": "plausibility",
    "tensor_vanished": "plausibility",
    "value_leap": "plausibility",
    "weights_unchanged": "plausibility",
    "zero_hole": "plausibility",
}


def proves_damage(findings: Iterable[Mapping[str, Any]]) -> bool:
    """Whether an error among these findings, as JSON, rests on proof. An unknown code does not."""
    return any(
        finding["severity"] == "error" and BASIS.get(finding["code"]) == "proof"
        for finding in findings
    )
