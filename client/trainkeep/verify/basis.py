"""Classifies errors by their evidence. A checkpoint may be deleted only for proven damage."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, Literal

Basis = Literal["proof", "absence", "plausibility"]
Findings = Iterable[Mapping[str, Any]]  # As JSON.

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
    # It cannot be loaded, since a part is absent. That part may lie elsewhere, and the files that
    # are there may be the only ones of their kind.
    "bad_array": "absence",
    "bad_manifest": "absence",
    "missing_file": "absence",
    "missing_index": "absence",
    "missing_index_entry": "absence",
    "missing_metadata": "absence",
    "missing_rank": "absence",
    "missing_shard": "absence",
    "missing_tensor": "absence",
    "missing_weights": "absence",
    # It loads without this part, which may have been left out on purpose.
    "incomplete_weights": "plausibility",
    "missing_optimizer": "plausibility",
    "missing_scheduler": "plausibility",
    "unfinished_save": "plausibility",
    # The bytes are the writer's, and what they hold looks wrong.
    "impossible_state": "plausibility",
    "impossible_value": "plausibility",
    "inf": "plausibility",
    "nan": "plausibility",
    "negative_variance": "plausibility",
    "placeholder_tensor": "plausibility",
    "shape_mismatch": "plausibility",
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


def basis_of(finding: Mapping[str, Any]) -> Basis | None:
    """None for a warning, a note or an unknown code."""
    return BASIS.get(finding["code"]) if finding["severity"] == "error" else None


def proves_damage(findings: Findings) -> bool:
    return any(basis_of(finding) == "proof" for finding in findings)


def is_only_likely(findings: Findings) -> bool:
    """Whether there are errors, and all of them rest on plausibility."""
    return {basis_of(each) for each in findings if each["severity"] == "error"} == {"plausibility"}


def key_of_kind(code: str) -> str:
    """The key of a finding that names no place, such as a count of others. It stands for all."""
    return f"{code}:"


def is_accepted(finding: Mapping[str, Any], accepted: Collection[str]) -> bool:
    return finding["key"] in accepted or key_of_kind(finding["code"]) in accepted


def likely_keys(findings: Findings) -> list[str]:
    """The fewest keys that accept every error that is only likely."""
    likely = [finding for finding in findings if basis_of(finding) == "plausibility"]
    kinds = {key_of_kind(each["code"]) for each in likely} & {each["key"] for each in likely}
    return sorted(kinds | {each["key"] for each in likely if not is_accepted(each, kinds)})
