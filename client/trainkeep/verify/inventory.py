"""Which files make up a checkpoint, and what they are expected to be."""

import posixpath
from collections.abc import Iterable, Iterator

from trainkeep.manifest import (
    MANIFEST_NAME,
    POINTER_FILES,
    FileRecord,
    ManifestError,
    is_checkpoint_file,
    read_manifest,
)
from trainkeep.storage import Location, NotFound
from trainkeep.verify.report import Finding, error, note
from trainkeep.verify.sidecars import published_digests


class Inventory:
    """Lists a location's files. Raises `NotFound` if nothing of the checkpoint is there."""

    def __init__(self, location: Location, expected: Iterable[FileRecord] | None) -> None:
        self.location = location
        self.expected = {record.path: record for record in expected or ()}
        self.step: int | None = None
        self._findings: list[Finding] = []
        listed = location.files()
        self.present = {info.path for info in listed}
        if not self.expected and MANIFEST_NAME in self.present:
            self._read_manifest()
        if self.expected:
            self.files = [info for info in listed if info.path in self.expected]
        else:
            self.files = [i for i in listed if location.is_file or is_checkpoint_file(i.path)]
        if not self.files:
            raise NotFound(f"{location.uri} holds none of a checkpoint's files")
        self.published = published_digests(location, self.present)
        if not self.expected and not location.is_file:
            self._follow_pointers()

    def findings(self, lost: set[str]) -> Iterator[Finding]:
        """`lost` are the files that were listed, but gone when they were to be read."""
        yield from self._findings
        for path in sorted(self.expected.keys() - self.present | lost):
            yield error("missing_file", path, "It was saved with the checkpoint, and is gone.")
        for path in sorted(self.published.keys() - self.present - self.expected.keys()):
            sidecar = self.published[path].sidecar
            if is_checkpoint_file(path) and (not self.expected or sidecar in self.expected):
                yield error("missing_file", path, f"{sidecar} lists it.")
        if self.expected:
            for path in sorted(filter(is_checkpoint_file, self.present - self.expected.keys())):
                yield note("unlisted_file", path, "It was not saved with the checkpoint: ignored.")

    def _read_manifest(self) -> None:
        try:
            manifest = read_manifest(self.location)
        except ManifestError as problem:
            self._findings.append(error("bad_manifest", MANIFEST_NAME, f"{problem}."))
            return
        if manifest:
            self.expected = {record.path: record for record in manifest.files}
            self.step = manifest.step

    def _follow_pointers(self) -> None:
        """DeepSpeed and Megatron resume from the directory that such a file names."""
        for path in sorted(self.present):
            directory, name = posixpath.split(path)
            if name not in POINTER_FILES:
                continue
            with self.location.open(path) as file:
                tag = file.read(0, 256).decode("utf-8", "replace").strip()
            if name.endswith(".txt") and tag.isascii() and tag.isdigit():
                tags = [f"iter_{int(tag):07}", f"global_step_{tag}", f"global_step{tag}"]
            elif name.endswith(".txt") or any("mp_rank_" in other for other in self.present):
                tags = [tag]
            else:
                continue
            places = tuple(posixpath.join(directory, each) + "/" for each in tags)
            if not any(other.startswith(places) for other in self.present):
                message = f"{name} names this directory as the one to resume from."
                self._findings.append(error("missing_file", places[0].rstrip("/") or path, message))
