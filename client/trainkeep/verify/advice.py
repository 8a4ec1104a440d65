"""What to do about each kind of finding."""

_RESTORE = "Restore the file from another copy, or resume from an earlier checkpoint."
_EARLIER = "Resume from an earlier checkpoint."
_DIVERGED = "Resume from an earlier checkpoint, and look for a divergence or a faulty GPU."
_IF_MEANT = "If that was meant, accept this finding; otherwise resume from an earlier checkpoint."
_RETRY = "Nothing is known about the bytes: check again when it can be read."

ADVICE = {
    **dict.fromkeys(("bad_array", "bad_header", "bad_json", "bad_pickle"), _RESTORE),
    **dict.fromkeys(("crc_mismatch", "digest_mismatch", "size_mismatch", "missing_file"), _RESTORE),
    **dict.fromkeys(("missing_shard", "missing_rank", "missing_tensor"), _RESTORE),
    **dict.fromkeys(("missing_index", "missing_index_entry", "missing_weights"), _RESTORE),
    **dict.fromkeys(("nan", "inf", "impossible_value", "negative_variance"), _DIVERGED),
    **dict.fromkeys(("zero_hole", "value_leap", "weights_unchanged", "stale_file"), _IF_MEANT),
    **dict.fromkeys(("tensor_vanished", "file_vanished", "shape_changed"), _IF_MEANT),
    **dict.fromkeys(("unreachable", "still_changing"), _RETRY),
    "bad_manifest": "Restore it from another copy, or remove it to check without its digests.",
    "changed_in_place": f"If a rollback saved this step again, accept this finding. {_RESTORE}",
    "empty_file": f"Check for a full disk or quota. {_RESTORE}",
    "error_page": "Download it again, with the right address and credentials.",
    "impossible_state": f"A resume would take wrong steps. {_IF_MEANT}",
    "incomplete_weights": f"What is absent would be loaded with random values. {_IF_MEANT}",
    "lfs_pointer": "Run `git lfs pull`.",
    "missing_metadata": f"If no save is under way, it never finished. {_EARLIER}",
    "missing_optimizer": f"A resume would silently reset this state. {_RESTORE}",
    "missing_scheduler": f"A resume would silently reset this state. {_RESTORE}",
    "no_baseline": "Name an earlier checkpoint that is sound.",
    "not_found": "Check the path.",
    "not_inspected": "Its tensors were not all examined; run a load drill.",
    "outside_roots": "Replace the link with the file, or add its target to the storage roots.",
    "placeholder_tensor": "Save again with the full weights gathered (ZeRO-3, FSDP, meta device).",
    "shape_mismatch": f"It may be one rank's part, or another model's. {_IF_MEANT}",
    "step_mismatch": f"Its parts may come from different saves. {_IF_MEANT}",
    "too_large": "Register it with the digests of its files, or give it a manifest.",
    "truncated": f"Check for a full disk or a killed writer. {_RESTORE}",
    "unfinished_save": f"Trainer could not resume from it. {_IF_MEANT}",
    "unsafe_pickle": "Do not load it, unless you know who wrote it and why.",
    "unstable_read": "The bytes are right, but the storage or the network corrupts reads.",
}
