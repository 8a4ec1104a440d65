"""Keeps needed checkpoints by hard link, so that a watched trainer's rotation cannot lose them."""

import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from trainkeep.api.client import Client, route
from trainkeep.api.run_context import PRIVATE_DIRECTORY
from trainkeep.checkpointing.rotation import LAST_SAFE, spared_by_registry
from trainkeep.storage import is_s3, normalize_uri
from trainkeep.storage.uris import is_within

DEFAULT_LIMIT = 8
_KEPT = f"{PRIVATE_DIRECTORY}/.kept"


class HardLinks:
    """A link takes no space until the trainer removes its own file. Then it becomes a copy.

    Each checkpoint's links lie in `.trainkeep/.kept/RUN/ID/`, under the same path as the original.
    """

    def __init__(
        self, client: Client, directory: str, run: str, *, limit: int, say: Callable[[str], None]
    ) -> None:
        self._client, self._run, self._limit, self._say = client, run, limit, say
        self._directory = Path(directory)
        self._root = self._directory / _KEPT / route(run)

    def update(self) -> None:
        """Link the checkpoints that must be kept, and remove the links of the others."""
        spared = spared_by_registry(self._client, self._run, LAST_SAFE)
        ours = [each for each in spared if is_within(normalize_uri(each["uri"]), self._uri)]
        wanted = {each["id"]: each for each in ours[: self._limit]}
        for key, checkpoint in wanted.items():
            if not (self._root / key).exists():
                self._link(checkpoint)
        for folder in self._root.glob("*"):
            if folder.name not in wanted:
                self._release(folder)

    def take_over(self, checkpoint: str, place: str) -> bool:
        """The trainer has removed its files. Register the links, if there are any, as a copy."""
        kept = self._kept_place(checkpoint, place)
        if kept.exists():
            self._client.post(route("checkpoints", checkpoint, "copies"), {"uri": str(kept)})
        return kept.exists()

    @property
    def _uri(self) -> str:
        return str(self._directory)

    def _kept_place(self, checkpoint: str, place: str) -> Path:
        return self._root / checkpoint / Path(place).relative_to(self._directory)

    def _link(self, checkpoint: dict[str, Any]) -> None:
        place = normalize_uri(checkpoint["uri"])
        listed = self._client.get(route("checkpoints", checkpoint["id"]))["files"]
        unfinished = self._root / f"{checkpoint['id']}.partial"
        try:
            for file in _files_at(Path(place), [each["path"] for each in listed]):
                _link(file, unfinished / file.relative_to(self._directory))
            unfinished.rename(self._root / checkpoint["id"])
        except OSError as error:
            if not isinstance(error, FileNotFoundError):  # The trainer got there first.
                self._say(f"step {checkpoint['step']} cannot be kept by hard link: {error}")

    def _release(self, folder: Path) -> None:
        if not folder.suffix:
            for copy in self._client.get(route("checkpoints", folder.name))["copies"]:
                if is_within(normalize_uri(copy["uri"]), str(folder)):
                    self._client.post(route("runs", self._run, "rotated"), {"uri": copy["uri"]})
        shutil.rmtree(folder, ignore_errors=True)


def why_not_linkable(directory: str) -> str | None:
    """None if the directory's file system has hard links."""
    if is_s3(directory):
        return "S3 has no hard links"
    probe = Path(directory, _KEPT, f".probe-{os.urandom(4).hex()}")
    try:
        probe.mkdir(parents=True)
        (probe / "file").touch()
        _link(probe / "file", probe / "link")
    except OSError as error:
        return f"no hard link can be made there ({error.strerror})"
    finally:
        shutil.rmtree(probe, ignore_errors=True)
    return None


def put_back(uri: str) -> str:
    """Link a kept checkpoint back to where its trainer looks for it, and return that place."""
    directory, is_kept, rest = uri.partition(f"/{_KEPT}/")
    if not is_kept or rest.count("/") < 2:
        return uri
    place = Path(directory, rest.split("/", 2)[2])
    if place.exists():
        return uri
    for file in _files_at(Path(uri), []):
        _link(file, place / file.relative_to(uri))
    return str(place)


def _files_at(place: Path, listed: list[str]) -> Iterator[Path]:
    if place.is_file():
        yield place
    elif listed:
        yield from (place / path for path in listed)
    else:
        inside = (each for each in place.rglob("*") if each.is_file())
        yield from (
            each for each in inside if each.relative_to(place).parts[0] != PRIVATE_DIRECTORY
        )


def _link(file: Path, link: Path) -> None:
    link.parent.mkdir(parents=True, exist_ok=True)
    link.unlink(missing_ok=True)
    os.link(file.resolve(), link)
