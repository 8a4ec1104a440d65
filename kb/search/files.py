"""What search reads of a long text, and of an attached file."""

from trainkeep.diagnose import LogError
from trainkeep.diagnose.reading import read_blocks

# Of each end of a log or a file.
END_CHARACTERS = 100_000
_MAX_UNPACKED_BYTES = 64 * 2**20
_SAMPLE = 4_000


def text_of_file(content: bytes) -> str:
    """The end and then the start of a text file, which may be compressed. Blank for any other."""
    head = tail = b""
    try:
        for block in read_blocks(content, _MAX_UNPACKED_BYTES):
            if not head and not _is_text(block[:_SAMPLE].decode(errors="replace")):
                return ""
            if len(head) < END_CHARACTERS:
                head += block
            else:
                tail = (tail + block)[-END_CHARACTERS:]
    except LogError:
        pass  # What was read until then still counts.
    return (tail + b"\n" + head).decode(errors="ignore").strip()


def _is_text(sample: str) -> bool:
    """Text in another encoding has bytes that do not decode, but hardly a control character."""
    controls = sum(one < " " and one not in "\t\n\r\f\b" for one in sample)
    return controls <= len(sample) / 50
