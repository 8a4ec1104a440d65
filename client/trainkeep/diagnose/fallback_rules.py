"""Classifies lines that match no signature: whether they report a problem, and in what."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any

from trainkeep.diagnose.catalogue import PatternSet
from trainkeep.diagnose.signatures import (
    RULES,
    Signature,
    compile_pattern,
    read_document,
    signature_from,
)


def topics_of(text: bytes, raised: bool) -> Iterator[Signature]:
    """Yield the topics named in a line that reports a problem.

    A `raised` exception always reports one.
    """
    words = _words("complaint")
    if raised or (
        compile_pattern(words.pattern).search(text)
        and not compile_pattern(words.unless).search(text)
    ):
        named = _topic_set().matching(text)
        yield from (topic for topic in topics() if topic in named)


def alarms(text: bytes) -> bool:
    """Whether a line says plainly that something failed, and not only that it is amiss."""
    return bool(compile_pattern(_words("alarm").pattern).search(text))


@cache
def topics() -> tuple[Signature, ...]:
    """Return the topics, the most specific first."""
    tables = _document()["signature"]
    return tuple(replace(signature_from({"role": "symptom", **t}), fallback=True) for t in tables)


@cache
def _document() -> dict[str, Any]:
    return read_document(RULES.with_name("fallback_rules.toml"))


@cache
def _words(table: str) -> Signature:
    return signature_from({"id": table, **_document()[table]})


@cache
def _topic_set() -> PatternSet:
    return PatternSet(topics())
