"""Passes parts of a checkpoint's files between the nodes of a job, over its process group."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from trainkeep.distributed.ranks import Ranks
from trainkeep.manifest import new_hasher
from trainkeep.storage import StorageError

_MESSAGE_BYTES = 32 << 20
_DIGEST_BYTES = 32


class Piece(NamedTuple):
    path: str
    offset: int
    length: int


class Parcel(NamedTuple):
    """Pieces that one rank sends to another. A later round may pass on what an earlier brought."""

    round: int
    sender: int
    receiver: int
    pieces: Sequence[Piece]


def exchange(ranks: Ranks, folder: Path, parcels: Iterable[Parcel]) -> None:
    """Send and receive this rank's parcels, from and into `folder`. All ranks give the same list.

    Raises StorageError only at the end, so that no other rank is left waiting.
    """
    problems: list[str] = []
    mine = [each for each in parcels if ranks.rank in (each.sender, each.receiver)]
    # One order for all cannot deadlock, and in this one each rank has one partner at a time.
    mine.sort(key=lambda each: (each.round, each.sender ^ each.receiver, each.sender))
    for parcel in mine:
        for pieces in _messages(parcel.pieces):
            content = bytearray(sum(piece.length for piece in pieces) + _DIGEST_BYTES)
            message, view = torch.frombuffer(content, dtype=torch.uint8), memoryview(content)
            is_sender = parcel.sender == ranks.rank
            if not is_sender:
                ranks.receive(message, parcel.sender)
            try:
                (_pack if is_sender else _unpack)(folder, pieces, view)
            except (OSError, StorageError) as error:
                problems.append(f"{pieces[0].path} did not pass between two nodes: {error}")
            if is_sender:
                ranks.send(message, parcel.receiver)
    if problems:
        raise StorageError(problems[0])


def _messages(pieces: Sequence[Piece]) -> Iterator[list[Piece]]:
    batch: list[Piece] = []
    size = 0
    for path, offset, length in pieces:
        for start in range(0, max(length, 1), _MESSAGE_BYTES):
            part = Piece(path, offset + start, min(_MESSAGE_BYTES, length - start))
            if size + part.length > _MESSAGE_BYTES:
                yield batch
                batch, size = [], 0
            batch.append(part)
            size += part.length
    if batch:
        yield batch


def _spans(pieces: list[Piece], view: memoryview) -> Iterator[tuple[Piece, memoryview]]:
    start = 0
    for piece in pieces:
        yield piece, view[start : start + piece.length]
        start += piece.length


def _digest(view: memoryview) -> bytes:
    hasher = new_hasher()
    hasher.update(view[:-_DIGEST_BYTES])
    return bytes(hasher.digest())


def _pack(folder: Path, pieces: list[Piece], view: memoryview) -> None:
    for piece, span in _spans(pieces, view):
        with (folder / piece.path).open("rb") as file:
            file.seek(piece.offset)
            if file.readinto(span) != piece.length:
                raise StorageError("the file is too short")
    view[-_DIGEST_BYTES:] = _digest(view)


def _unpack(folder: Path, pieces: list[Piece], view: memoryview) -> None:
    if view[-_DIGEST_BYTES:] != _digest(view):
        raise StorageError("what arrived does not match its digest")
    for piece, span in _spans(pieces, view):
        # Never through a link, which leads into a tier.
        descriptor = os.open(folder / piece.path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        with os.fdopen(descriptor, "wb") as file:
            file.seek(piece.offset)
            file.write(span)
