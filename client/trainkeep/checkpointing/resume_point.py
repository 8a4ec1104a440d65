"""A checkpoint that has been chosen, with the copies from which it can be loaded."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from trainkeep.storage import is_s3, normalize_uri

# The key in a checkpoint's metadata for the folder, on each node, of its copy in the fast tier.
FAST_COPY = "fast_copy"
_MAY_BE_SOUND = ("verified", "pending", "unreachable", "corrupt")


@dataclass
class ResumePoint:
    """A checkpoint to load, and how. Without an `id`, the registry does not know it."""

    uri: str
    id: str | None = None
    step: int | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    files: list[dict[str, Any]] = field(default_factory=list)
    base: str | None = None  # The id of the last of `bases`, which are oldest first.
    bases: list["ResumePoint"] = field(default_factory=list)
    copy: str | None = None
    # The nodes that hold a copy on their own disks.
    hosts: set[str] = field(default_factory=set)
    check_on_load: bool = False
    bytes_per_second: float | None = None
    delays: dict[str, float] = field(default_factory=dict)
    # Its copies that every node can reach, in the order in which to try them for each file.
    shared: list[str] = field(default_factory=list)
    # Which host is on record for each file of its copy in the fast tier.
    fast_hosts: dict[str, str] = field(default_factory=dict)

    @property
    def fast_uri(self) -> str | None:
        uri = self.metadata.get(FAST_COPY)
        return uri if isinstance(uri, str) and uri.startswith("/") else None

    @classmethod
    def of(cls, record: dict[str, Any], bases: Sequence[dict[str, Any]] = ()) -> "ResumePoint":
        point = cls(
            uri=normalize_uri(record["uri"]),
            id=record["id"],
            step=record["step"],
            metadata=record.get("metadata") or {},
            files=record.get("files") or [],
            base=record.get("base"),
            bases=[cls.of(base) for base in bases],
        )
        copies = [each for each in record.get("copies") or () if each["status"] in _MAY_BE_SOUND]
        copies.sort(key=lambda each: (_MAY_BE_SOUND.index(each["status"]), is_s3(each["uri"])))
        point.shared = [normalize_uri(each["uri"]) for each in copies if not each["hosts"]]
        if "copies" not in record:
            point.fast_hosts = {
                each["path"]: each["host"] for each in point.files if "host" in each
            }
        for copy in copies:
            if copy["uri"] == point.fast_uri:
                point.fast_hosts = copy["hosts"]
        if not point.shared:
            point.prefer(point.uri)
        return point

    def prefer(self, uri: str) -> None:
        self.uri = uri
        if uri != self.fast_uri:
            self.shared = list(dict.fromkeys([uri, *self.shared]))
