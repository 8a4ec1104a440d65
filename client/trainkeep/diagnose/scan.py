"""One pass over a log, in bounded memory, that gives its events.

All patterns are tried at once on each block. Only blocks that can matter are then read line by
line: both ends of the log, and the first and latest places where each signature occurs.
"""

import re
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field, replace
from datetime import datetime

from trainkeep.diagnose import origins
from trainkeep.diagnose.catalogue import Catalogue
from trainkeep.diagnose.diagnosis import Xid
from trainkeep.diagnose.events import Event
from trainkeep.diagnose.excerpt import Excerpt
from trainkeep.diagnose.lines import split_lines
from trainkeep.diagnose.reading import Source, read_blocks

_END_BLOCKS = 2
_SIGNATURE_BLOCKS = 2
# A signature that was absent for this many blocks begins a new episode.
_QUIET_BLOCKS = 2
_ESCAPES = ((b"\\n", b"\n\n"), (b'\\"', b'"'), (b"\\u003c", b"<"), (b"\\u003e", b">"))
_MAX_XIDS = 1000
# For the trend of the loss: the start of every nth block, with n doubled as the log grows.
_SAMPLES = 32
_SAMPLE_BYTES = 4096
_XID = re.compile(rb"Xid \((?:PCI:)?([0-9A-Fa-f:.]{4,16})[^)\n]{0,30}\): (\d{1,6})")

Block = tuple[int, int, bytes]  # Its place among the blocks, its first line's number, its text.


@dataclass
class Scan:
    """What one log holds."""

    events: list[Event]
    hosts: list[tuple[int | str, str]]
    xids: list[Xid]


@dataclass
class _Sightings:
    first: list[Block] = field(default_factory=list)
    latest: deque[Block] = field(default_factory=lambda: deque(maxlen=_SIGNATURE_BLOCKS))
    episodes: deque[Block] = field(default_factory=lambda: deque(maxlen=_SIGNATURE_BLOCKS))

    def add(self, block: Block) -> None:
        if len(self.first) < _SIGNATURE_BLOCKS:
            self.first.append(block)
        if not self.latest or block[0] - self.latest[-1][0] > _QUIET_BLOCKS:
            self.episodes.append(block)
        self.latest.append(block)


def scan(
    log: Source,
    name: str | None,
    catalogue: Catalogue,
    now: datetime,
    limit: int | None,
    encoding: str | None,
) -> Scan:
    """Read a log to its end."""
    head: list[Block] = []
    tail: deque[Block] = deque(maxlen=_END_BLOCKS)
    sightings: dict[str, _Sightings] = defaultdict(_Sightings)
    xids: dict[tuple[str, int, str], Xid] = {}
    samples: list[Block] = []
    number = stride = 1
    for index, text in enumerate(read_blocks(log, limit, encoding=encoding)):
        block = (index, number, text)
        (head if index < _END_BLOCKS else tail).append(block)
        if index % stride == 0:
            samples.append((index, number, text[: text.rfind(b"\n", 0, _SAMPLE_BYTES) + 1]))
            if len(samples) > _SAMPLES:
                samples, stride = samples[::2], 2 * stride
        for signature in catalogue.matching(_unescaped(text)):
            sightings[signature.id].add(block)
        if b"X" in text and b"Xid (" in text:
            _count_xids(text, number, name, xids)
        number += text.count(b"\n")

    kept = {block[0]: block for block in (*head, *tail)}
    for seen in sightings.values():
        kept.update((block[0], block) for block in (*seen.first, *seen.episodes, *seen.latest))
    lines = [line for _, first, text in sorted(kept.values()) for line in split_lines(text, first)]
    excerpt = Excerpt(lines, name, now)
    sample = [line for _, first, text in samples for line in split_lines(text, first)]
    return Scan(excerpt.events(catalogue, sample), origins.placements(lines), list(xids.values()))


def _unescaped(text: bytes) -> bytes:
    """Close enough to the messages of JSON records to tell which signatures they hold."""
    for escape, character in _ESCAPES:
        # Looking for one byte is far quicker than looking for two.
        if b"\\" not in text:
            break
        text = text.replace(escape, character)
    return text


def _count_xids(
    text: bytes, first: int, name: str | None, xids: dict[tuple[str, int, str], Xid]
) -> None:
    counts: Counter[tuple[str, int, str]] = Counter()
    for match in _XID.finditer(text):
        kind = "SXid" if text[match.start() - 1 : match.start()] == b"S" else "Xid"
        key = (kind, int(match[2]), match[1].decode())
        if key not in xids and len(xids) < _MAX_XIDS:
            xids[key] = Xid(*key, 0, first + text.count(b"\n", 0, match.start()), name)
        counts[key] += 1
    for key in counts.keys() & xids.keys():
        xids[key] = replace(xids[key], count=xids[key].count + counts[key])
