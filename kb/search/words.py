"""Splits text into search terms, the same way for both databases.

Their own tokenizers take a run of Chinese for one word, or need three characters. Here such a run
becomes its single characters and overlapping pairs, so a word of any length is found.
"""

import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain

_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U0003134f"
_RUN = re.compile(f"([{_UNSPACED}]+)|([^\\W_{_UNSPACED}]+)")
# The parts of `OutOfMemoryError` or `Xid79`.
_PART = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
_ACCENTS = re.compile("[\u0300-\u036f]")
_ENDING = re.compile(r"(?<=[a-z]{3})(?:ing|ed|es|e|(?<!s)s)$")
_LONGEST = 64
# `Xid 79`, or as the driver writes it, `Xid (PCI:0000:3b:00): 79`. People type `Xid79`.
_NUMBERED = re.compile(r"\b([A-Za-z]{2,20})(?: \(PCI:[\w:.]{1,20}\))?[ :=#-]{1,2}([0-9]{1,5})\b")


def index_terms(text: str) -> list[str]:
    """Every term under which a text should be found, each once, in order of appearance."""
    text = _normal(text)
    pieces = dict.fromkeys(text.split())
    joined = [f"{word.lower()}{number}" for word, number in _NUMBERED.findall(text)]
    terms = (_terms_of_short(one) if len(one) <= _LONGEST else _terms_of(one) for one in pieces)
    return list(dict.fromkeys(chain(*terms, joined)))


def query_terms(text: str) -> list[str]:
    """The terms that a text must be indexed under to match these words."""
    terms: list[str] = []
    for unspaced, word in _RUN.findall(_normal(text)):
        terms += (_pairs(unspaced) or [unspaced]) if unspaced else [_stem(word)]
    return list(dict.fromkeys(term[:_LONGEST] for term in terms))


def _terms_of(piece: str) -> tuple[str, ...]:
    return tuple(term[:_LONGEST] for term in _index_terms(piece))


# The rows of an import repeat the same words.
_terms_of_short = lru_cache(maxsize=16_384)(_terms_of)


def _index_terms(text: str) -> Iterator[str]:
    for unspaced, word in dict.fromkeys(_RUN.findall(text)):
        if unspaced:
            yield from _pairs(unspaced)
            yield from unspaced
            continue
        yield _stem(word)
        if word.isascii() and len(word) <= _LONGEST and len(parts := _PART.findall(word)) > 1:
            yield from (_stem(part) for part in parts if len(part) > 1)


def _normal(text: str) -> str:
    if text.isascii():
        return text
    return unicodedata.normalize("NFC", _ACCENTS.sub("", unicodedata.normalize("NFKD", text)))


def _pairs(run: str) -> list[str]:
    return [run[start : start + 2] for start in range(len(run) - 1)]


def _stem(word: str) -> str:
    word = word.casefold()
    return _ENDING.sub("", word) if word.isalpha() else word
