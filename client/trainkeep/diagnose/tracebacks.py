"""What surrounds an error: the frames that led to it, and the rest of its message."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice, takewhile
from typing import NamedTuple

from trainkeep.diagnose.lines import Line

# How far above a line, or above the last frame seen, its context reaches.
NEARBY = 45
_DEEPEST = 400
_NEXT_TO = 3
_HEAD = "Traceback (most recent"
# Python's own form; then IPython's two and Rich's.
_FRAME = re.compile(
    r'File "(?P<file>[^"]*)", line \d+,? in (?P<function>[\w<>.]+)'
    r"|(?:^|[ │])(?P<file2>[^ │]+\.pyx?|<ipython[\w-]+>)(?::\d+,?)? in (?P<function2>[\w<>.]+)"
)
_INSTALLED = re.compile(r"^.*/(?:(?:site|dist)-packages|lib(?:64)?/python[\d.]+)/")
_SCRIPT = re.compile(r'File "(/[^"]*)/[^"/]*", line 0, in (?:<module>|main)$')
_WRITER = re.compile(r"\[(?:rank|default) ?\d+\]|^ *\d+: |\[\d+,\d+\]<std|pid=\d+")
_ENDS_MESSAGE = re.compile(
    r'Traceback \(|File "|During handling|above exception|\d\d:\d\d:\d\d|\wError: |WARN|Warning'
    r"|\b[IWE]\d{3,4} "
)


class Context(NamedTuple):
    """What one process wrote up to an error, in order."""

    # From the line above its traceback to the error. Frames read `File "PATH", line 0, in NAME`,
    # and the path of an installed package begins with `<lib>/`.
    lines: list[str]
    # The last few lines before the traceback, less any warnings.
    introduction: list[str]

    @property
    def assertion(self) -> str:
        """The statement that failed, if it is an `assert`."""
        source = (text for text in self.lines[-4:-1] if " assert " in f" {text}")
        return next(source, "") if "AssertionError" in self.lines[-1] else ""


def context(lines: Sequence[Line], position: int) -> Context:
    found, reach = [lines[position].text], NEARBY
    places = _same_writer(lines, position, range(position - 1, position - _DEEPEST, -1))
    above = (lines[place].text for place in places if not _warns(lines, place))
    for text in above:
        if " in " in text and (frame := _FRAME.search(text[:600])):
            path = (frame["file"] or frame["file2"] or "").replace("\\", "/")
            path = _INSTALLED.sub("<lib>/", path)
            function = (frame["function"] or frame["function2"]).rpartition(".")[2]
            text, reach = f'File "{path}", line 0, in {function}', NEARBY + 1
        found.append(text)
        if _HEAD in text:
            before = list(islice(above, _NEXT_TO))[::-1]
            return Context(
                before[-1:] + _relative(found[::-1]), [t for t in before if "WARN" not in t]
            )
        if not (reach := reach - 1):
            break
    return Context(_relative(found[::-1]), [])


def _relative(texts: list[str]) -> list[str]:
    """Drop from each frame the place where the program is kept, such as /data or /checkpoint."""
    script = next(filter(None, map(_SCRIPT.match, texts)), None)
    home = f"{re.escape(script[1])}|" if script else ""
    place = re.compile(rf'^File "(?:{home}/[^/"]+)/')
    return [place.sub('File "/', text) for text in texts]


def continuation(lines: Sequence[Line], position: int) -> list[str]:
    """Return the lines that an error's message may run on to."""
    places = _same_writer(lines, position, range(position + 1, position + NEARBY))
    below = (lines[place].text for place in places)
    return list(takewhile(lambda text: not _ENDS_MESSAGE.search(text), islice(below, _NEXT_TO)))


def _warns(lines: Sequence[Line], position: int) -> bool:
    """Whether a line is a Python warning, or the source line that one quotes."""
    quoted = position > 0 and lines[position].text.startswith("  ")
    return any("Warning: " in line.text for line in lines[position - quoted : position + 1])


def _same_writer(lines: Sequence[Line], position: int, places: range) -> Iterator[int]:
    """Yield the positions of lines that no other process wrote.

    Stops once this process has been silent for long.
    """
    own, last = _WRITER.search(lines[position].text, 0, 100), position
    for place in places:
        if not 0 <= place < len(lines) or abs(place - last) > NEARBY:
            return
        other = own and _WRITER.search(lines[place].text, 0, 100)
        if not (own and other) or other[0] == own[0]:
            last = place
            yield place
