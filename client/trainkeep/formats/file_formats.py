"""The table of file formats. To add one, write its reader and list it in `FILE_FORMATS`.

Torch's distributed checkpoints and Orbax's are not in it: their files can only be read together.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

from trainkeep.formats import megatron, torch_save, zips
from trainkeep.formats.json_files import read_json
from trainkeep.formats.layout import FileLayout
from trainkeep.formats.safetensors import read_safetensors
from trainkeep.storage import Reader

_PROMISES_TENSORS = re.compile(
    r".*\.(pt|pth|ckpt|safetensors)|(pytorch_model|adapter_model|optimizer|scheduler).*\.bin"
    r"|.*\.pth?\.tar|training_args\.bin|random_states_\d+\.pkl"
)
_NEEDED_JSON = re.compile(r"(.*_)?config\.json|(trainer_state|tokenizer)\.json|.*\.index.*\.json")


@dataclass(frozen=True)
class Head:
    """A file's name and its first few kilobytes."""

    name: str
    data: bytes
    file: Reader

    @property
    def promises_tensors(self) -> bool:
        """Whether the file's name suggests tensors.

        This only decides whether unrecognised content counts as damage or as an unrelated file.
        """
        return bool(_PROMISES_TENSORS.fullmatch(self.name.lower()))

    @property
    def is_pickle(self) -> bool:
        return self.data[:1] == b"\x80" and self.data[1:2] in b"\2\3\4\5"

    @property
    def has_json_header(self) -> bool:
        return self.data[8:9] == b"{" and self.data[4:8] == bytes(4)


@dataclass(frozen=True)
class FileFormat:
    name: str
    recognises: Callable[[Head], bool]
    # Adds the file's tensors, checksums and counters to the layout, without running any of its
    # code. It raises `Malformed` for damage.
    read: Callable[[FileLayout, Reader], None]


def ends_like_torch(file: Reader) -> bool:
    tail = file.read(max(0, file.size - 1024), 1024)
    return zips.END_MAGIC in tail and b"/version" in tail and b"/data" in tail


def _is_torch_zip(head: Head) -> bool:
    return head.data.startswith(zips.MAGIC) and (
        head.promises_tensors or b"/data.pkl" in head.data[:400] or ends_like_torch(head.file)
    )


def _is_torch_legacy(head: Head) -> bool:
    if head.is_pickle:
        return torch_save.LEGACY_MAGIC in head.data[:32]
    return head.data.startswith(torch_save.LEGACY_MAGIC_IN_PROTOCOL_1)


def _is_needed_json(head: Head) -> bool:
    if head.name == megatron.COMMIT_FILE:
        return b'"sharded_backend"' in head.data
    return bool(_NEEDED_JSON.fullmatch(head.name))


def _is_safetensors(head: Head) -> bool:
    has_keys = b'"data_offsets"' in head.data or b'"__metadata__"' in head.data
    is_named = head.name.endswith(".safetensors")
    return is_named or (head.has_json_header and (head.promises_tensors or has_keys))


# The first that recognises a file reads it.
FILE_FORMATS = (
    FileFormat("torch_zip", _is_torch_zip, torch_save.read_zip),
    FileFormat("torch_legacy", _is_torch_legacy, torch_save.read_legacy),
    FileFormat(
        "safetensors",
        _is_safetensors,
        lambda layout, file: read_safetensors(layout, file, 0, file.size),
    ),
    FileFormat("json", _is_needed_json, read_json),
)
