"""Matching hundreds of signatures at once."""

import time
from collections.abc import Iterable
from functools import cache, cached_property, lru_cache
from typing import Any

import re2

from trainkeep.diagnose.signatures import (
    PATTERN_MEMORY,
    ROLES,
    Signature,
    SignatureError,
    builtin_signatures,
    engine_options,
    engine_pattern,
)

_AUTOMATON_MEMORY = 48 * 2**20
# The automaton gets this long to warm up, plus the time that the prefilter would take at best.
_WARM_UP_SECONDS = 0.15
_SECONDS_A_BYTE = 40e-9
_TRIAL_BYTES = 2048


class Catalogue:
    """The user's signatures, then the built-in ones."""

    def __init__(self, extra: Iterable[Signature] = ()) -> None:
        own = tuple(extra)
        # A user's signature replaces the built-in one of the same id.
        self._replaced = {signature.id for signature in own}
        self._own = _pattern_set(own) if own else None

    def matching(self, text: bytes) -> list[Signature]:
        """Return the signatures whose pattern is in `text`, in order of precedence."""
        found = _builtin_set().matching(text)
        if not self._own:
            return found
        return self._own.matching(text) + [s for s in found if s.id not in self._replaced]


class PatternSet:
    """Two engines that give the same answer, chosen by how the text treats them.

    One automaton for all patterns is by far the quicker on repetitive logs, but it is built as it
    meets new wording, and crawls on prose. Then a prefilter picks the few patterns worth trying.
    """

    def __init__(self, signatures: Iterable[Signature]) -> None:
        self._signatures = sorted(signatures, key=lambda s: (s.fallback, ROLES.index(s.role)))
        self._automaton = re2.Set.SearchSet(engine_options(_AUTOMATON_MEMORY))
        self._seconds_behind = 0.0
        self._keeps_pace = False
        try:
            for signature in self._signatures:
                self._automaton.Add(engine_pattern(signature.pattern))
            self._automaton.Compile()
        except re2.error:
            for signature in self._signatures:
                signature.check()
            raise SignatureError("the signatures are too many to match together") from None

    def matching(self, text: bytes) -> list[Signature]:
        fair_time = len(text) * _SECONDS_A_BYTE
        self._seconds_behind = max(0.0, self._seconds_behind - fair_time)
        if not self._keeps_pace and len(text) > _TRIAL_BYTES:
            self._try_in_pieces(text)
        if self._seconds_behind > _WARM_UP_SECONDS and self._prefilter is not None:
            found = self._prefilter.Match(text)
        else:
            found = self._run_automaton(text)
        return [self._signatures[index] for index in sorted(found or ())]

    def _try_in_pieces(self, text: bytes) -> None:
        """Match a block in pieces.

        A match cannot be interrupted, and a whole block of new wording would take a second.
        """
        for start in range(0, len(text), _TRIAL_BYTES):
            if self._seconds_behind > _WARM_UP_SECONDS:
                self._keeps_pace = False
                return
            self._run_automaton(text[start : start + _TRIAL_BYTES])

    def _run_automaton(self, text: bytes) -> Any:
        started = time.thread_time()
        found = self._automaton.Match(text)
        seconds = time.thread_time() - started
        self._seconds_behind += seconds
        self._keeps_pace = seconds < len(text) * _SECONDS_A_BYTE
        return found

    @cached_property
    def _prefilter(self) -> Any:
        """Build the prefilter.

        Returns None if the patterns' literals exceed its memory limit, which cannot be raised.
        """
        prefilter, options = re2.Filter(), engine_options(PATTERN_MEMORY)
        try:
            for signature in self._signatures:
                prefilter.Add(engine_pattern(signature.pattern), options)
            prefilter.Compile()
        except re2.error:
            return None
        return prefilter


@lru_cache(maxsize=2)
def _pattern_set(signatures: tuple[Signature, ...]) -> PatternSet:
    return PatternSet(signatures)


@cache
def _builtin_set() -> PatternSet:
    return PatternSet(builtin_signatures())
