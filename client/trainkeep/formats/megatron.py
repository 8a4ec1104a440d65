"""What Megatron adds to a distributed checkpoint."""

import re

from trainkeep.formats.layout import FileLayout

# Megatron writes this file last, and loads no distributed checkpoint without it.
COMMIT_FILE = "metadata.json"
# The entry that holds the iteration and the arguments. Older releases keep them in a file.
COMMON_STATE = "common_state/shard_0_1"
COMMON_FILE = "common.pt"
# Each rank's file, in the format that is not distributed.
RANK_FILE = "model_optim_rng.pt"

_OPTIMIZER_BUCKET = re.compile(r"optimizer\.distributed\.dp_group_idx_\d+\.gbuf_idx_\d+\.dtype_")
_PARAMETER_ALIGNMENT = 64


def is_padding(name: str, corner: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """Whether a shard may be the uninitialised gap between two parameters of an optimizer's bucket.

    Each parameter begins at a multiple of 64 elements, and each gap is saved as a shard of its own.
    """
    if len(corner) != 1 or not _OPTIMIZER_BUCKET.search(name):
        return False
    start = corner[0] % _PARAMETER_ALIGNMENT
    return start > 0 and start + shape[0] <= _PARAMETER_ALIGNMENT


def add_common_state(layout: FileLayout, common: FileLayout) -> None:
    """Name what the entry holds as `common.pt` would, without the list that it is saved in."""
    layout.values |= {name.removeprefix("0."): value for name, value in common.values.items()}
    layout.values["sharded_backend"] = "torch_dist"
    layout.keys |= {name.removeprefix("0.") for name in common.keys}
    layout.tensors += [each._replace(name=each.name.removeprefix("0.")) for each in common.tensors]
