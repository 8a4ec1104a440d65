"""Work out from its content what a file is, and read its layout."""

import posixpath
import re
import threading
from contextlib import suppress

from trainkeep.formats import dcp, deepspeed, orbax, torch_save, zips
from trainkeep.formats.dcp_metadata import METADATA_NAME, Extent, Metadata
from trainkeep.formats.file_formats import FILE_FORMATS, Head, ends_like_torch
from trainkeep.formats.layout import FileLayout, Malformed
from trainkeep.storage import Location, NotFound, Reader

_HOLDS_DATA = re.compile(
    r".*\.(pt|pth|ckpt|safetensors|distcp|bin|pkl|pickle|np[yz]|onnx|gguf|h5|msgpack|nemo|tar)"
)
_DECORATION = re.compile(r".*\.(png|jpe?g|gif|svg|pdf|mp4|wav|flac|md)")
_ERROR_PAGE = re.compile(
    rb"(\xef\xbb\xbf)?\s*(<(!doctype|html|head|body|\?xml|error)|\{\s*\"(error|message|detail)"
    rb"|(\w+ ){0,2}not found|access denied|forbidden|unauthorized|invalid username|[45]\d\d[ :])",
    re.IGNORECASE,
)
_OTHER_FORMATS = (
    zips.MAGIC,
    b"\x1f\x8b",
    b"\x28\xb5\x2f\xfd",
    b"\xfd7zXZ",
    b"BZh",
    b"\x89HDF",
    b"GGUF",
)
_HEAD = 4096


def holds_data(path: str) -> bool:
    """Whether the name is one under which weights or training state are saved."""
    return bool(_HOLDS_DATA.fullmatch(path.lower())) or orbax.is_orbax_file(path)


class LayoutReader:
    """Reads the files of one checkpoint, sharing the metadata that several of them need."""

    def __init__(self, location: Location) -> None:
        self._location = location
        self._lock = threading.Lock()
        self._metadata: dict[str, Metadata] = {}

    def read(self, file: Reader) -> FileLayout:
        """Damage is recorded in the layout's `problems`; only storage errors are raised."""
        layout = FileLayout("bytes")
        path = file.info.path
        name = posixpath.basename(path)
        with layout.noting_problems():
            head = file.read(0, _HEAD)
            _reject_stand_in(name, head)
            if METADATA_NAME.fullmatch(name):
                return self._load_metadata(path).layout
            if name.endswith(".distcp"):
                if extents := self._extents(path):
                    layout.format = "dcp"
                    dcp.read_data_file(layout, file, extents)
            elif name == orbax.SAVE_FILE:
                orbax.read_save_file(layout, file)
            elif orbax.is_tree_file(name, head):
                orbax.read_tree(layout, file, self._location)
            elif not orbax.DATA_FILE.fullmatch(path):
                _read_by_content(layout, Head(name, head, file))
                deepspeed.name_by_path(layout, path)
        return layout

    def forget(self) -> None:
        """Make the next read fetch the shared metadata again."""
        with self._lock:
            self._metadata.clear()

    def _load_metadata(self, path: str) -> Metadata:
        with self._lock:
            if path not in self._metadata:
                with self._location.open(path) as file:
                    self._metadata[path] = Metadata(file)
            return self._metadata[path]

    def _extents(self, path: str) -> list[Extent]:
        directory, name = posixpath.split(path)
        for candidate in (".metadata", name.rpartition("_")[0] + ".metadata"):
            with suppress(NotFound):
                metadata = self._load_metadata(posixpath.join(directory, candidate))
                return metadata.extents_in(name)
        return []


def _reject_stand_in(name: str, head: bytes) -> None:
    if head.startswith(b"version https://git-lfs") and not _DECORATION.fullmatch(name):
        raise Malformed("lfs_pointer", "It is a Git LFS pointer, not the file itself.")
    if not holds_data(name):
        return
    if _ERROR_PAGE.match(head) and b"\0" not in head:
        raise Malformed("error_page", f"The file contains a server's response: {head[:60]!r}.")
    if not head and not name.endswith(".distcp"):  # A rank may have had nothing to write.
        raise Malformed("empty_file", "It is empty.")


def _read_by_content(layout: FileLayout, head: Head) -> None:
    for file_format in FILE_FORMATS:
        if file_format.recognises(head):
            layout.format = file_format.name
            file_format.read(layout, head.file)
            return
    _read_unrecognised(layout, head)


def _read_unrecognised(layout: FileLayout, head: Head) -> None:
    """It may be a bare pickle, a damaged checkpoint, or just some other file."""
    data, file = head.data, head.file
    is_foreign = data.startswith(_OTHER_FORMATS) or data[257:262] == b"ustar" or b"joblib." in data
    if is_foreign or head.has_json_header:
        return
    is_named_pickle = head.name.endswith((".pkl", ".pickle"))
    if b"protocol_version" in data[:64] and b"little_endian" in data[:128]:
        raise Malformed("bad_header", "The first bytes of this torch file are damaged.")
    if head.is_pickle and (head.promises_tensors or is_named_pickle):
        layout.format = "pickle"
        torch_save.read_pickle(layout, file)
    elif head.is_pickle or is_named_pickle:
        _try_pickle(layout, file)
    elif head.promises_tensors or (holds_data(head.name) and ends_like_torch(file)):
        _try_pickle(layout, file)
        if not layout.tensors:
            raise Malformed("bad_header", "Its first bytes are not those of any checkpoint format.")


def _try_pickle(layout: FileLayout, file: Reader) -> None:
    """Little marks this file as a pickle, so failing to read it as one proves nothing."""
    attempt = FileLayout("pickle")
    with attempt.noting_problems():
        torch_save.read_pickle(attempt, file)
    if attempt.problems:
        layout.problems += [found for found in attempt.problems if found.code == "unsafe_pickle"]
    else:
        vars(layout).update(vars(attempt))
