"""Mask tokens, keys and passwords in text, and leave sentences and ordinary links alone.

Each rule is a pattern that finds a place where a secret may stand, and a test of the value there.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import re2

MASK = "[masked]"

_SECRET_NAME = (
    r"(?:token|secret|passw(?:or)?d|passphrase|[_-]pass|[_-]pwd|credentials?"
    r"|(?:api|access|secret|private|account|auth|license|master|signing|wandb)[_ -]?key(?:_id)?)"
)
_COLOUR = r"(?:\x1b\[[0-9;]*m)*"
_IS = rf"{_COLOUR}\\?['\"]?[ \t]*[:=][ \t]*{_COLOUR}"
_VALUE = r"""(?:\\?"([^"\\\n]+)|\\?'([^'\\\n]+)|([^\x00-\x20"'`\\&,;)}]+))"""
_URL_VALUE = r"""([^\x00-\x20&#"'`<>)\\]+)"""

# Language models have tokens too, and so do paged lists.
_HARMLESS_NAME = re.compile(
    r"(?i)(?:--)?(?:[\w-]*[_-])?(?:pad|eos|bos|eod|eot|unk|sep|cls|mask|per|next|first|last|start"
    r"|end|stop|image|special|page|continuation)[_-]?token|[\w-]*(?:forward|backward)[_-]pass"
)
_PLACEHOLDER = re.compile(
    r"(?i)none|null|true|false|[*.x…]+|<[^>]*>?|\[masked\].*|--.*|\$[{(]?\w+|\{\{.*|\{\w+"
    r"|your[_-][a-z_-]+|(?-i:TOKEN|password)"
)
_NUMBER = re.compile(r"[\d.]+[a-z]{0,2}")
# One part of a name that a person made up: `bucket`, `AccessDenied`, `OPS`, `1234`, `70B`, `v2`.
_NAME_PART = re.compile(
    r"[a-z]{0,16}|[a-z]{0,12}(?:[A-Z][a-z]{2,15}){1,4}|[A-Z]{1,5}|\d{1,8}[A-Za-z]{0,2}"
    r"|[A-Za-z][a-z]{0,11}\d{1,3}|[A-Z]{1,4}\d{1,3}"
)
_WORD = re.compile(r"[(\[]?[A-Za-z][a-z]{0,19}(?:-[a-z]{1,15})?[.:!?\]]*")
_STATE = re.compile(
    r"(?i)(?:[a-z]+(?:ed|ing)|invalid|wrong|incorrect|unset|set|empty|absent|unknown|ok|fine|bad"
    r"|valid|stale|gone|lost|reset|yes|no|unavailable|forbidden|mismatch|error|timeout)\W*"
)
_MORE_WORDS = re.compile(r",? +\(?\w[\w'-]*(?:[ .,;)\r\n]|\Z)")


@dataclass(frozen=True)
class _Candidate:
    """A value that may be a secret, the part of the match before it, and the text after it."""

    before: str
    value: str
    after: str


def _is_readable(value: str) -> bool:
    """Whether it is made of words and short numbers, as names, paths and ticket numbers are."""
    return all(_NAME_PART.fullmatch(part) for part in re.split(r"[^A-Za-z0-9]+", value))


def _always(_: _Candidate) -> bool:
    return True


def _is_random(found: _Candidate) -> bool:
    return not _is_readable(found.value)


def _is_long_and_random(found: _Candidate) -> bool:
    return len(found.value) >= 16 and _is_random(found)


def _is_signature(found: _Candidate) -> bool:
    return "sig=" in found.before.lower() or _is_random(found)


def _is_credential(found: _Candidate) -> bool:
    """Judge what follows `Authorization:`, which also begins many a sentence."""
    if re.search(r"(?i)(?:bearer|basic|token) +\Z", found.before):
        return not _WORD.fullmatch(found.value)
    return "://" not in found.value and _is_long_and_random(found)


def _is_secret_setting(found: _Candidate) -> bool:
    """Judge the value of a setting or an option that is named like a secret."""
    value, name = found.value, re.split(r"[^\w-]", found.before, maxsplit=1)[0].lower()
    if _HARMLESS_NAME.match(name):
        return False
    if name.endswith("token") and (len(value) < 8 or _NUMBER.fullmatch(value)):
        return False
    if name.endswith("pass") and len(value) < 6 and _NUMBER.fullmatch(value):
        return False
    is_password = "pass" in name or "pwd" in name
    is_address = value.startswith(("/", "~/", "./", "http://", "https://"))
    if is_address and not is_password and _is_readable(value):
        return False
    if found.before.endswith(("'", '"')):
        return is_password or " " not in value or _is_random(found)
    if found.before.endswith("="):
        return True
    return not _reads_as_sentence(found, is_password, is_identifier="_" in name or "-" in name)


def _reads_as_sentence(found: _Candidate, is_password: bool, is_identifier: bool) -> bool:
    """Tell `password: expired last night` from `password: hunter2`."""
    goes_on = _MORE_WORDS.match(found.after)
    if _STATE.fullmatch(found.value) or not found.value[:2].isascii():
        return True
    if is_password or is_identifier:
        is_word = _WORD.fullmatch(found.value) or re.fullmatch(r"[A-Z][A-Z\d]{1,4}", found.value)
        return bool(goes_on and (is_word or (not is_password and len(found.value) < 9)))
    # A token or a key that a service issued is never made of words.
    has_digits = re.search(r"[a-z]\d", found.value)
    return _is_readable(found.value) and bool(goes_on or not has_digits)


_Rule = tuple[str, Callable[[_Candidate], bool]]
# In each pattern, the one group that takes part in a match is the value.
_TOKEN_RULES: tuple[_Rule, ...] = (
    (
        r"(hf_[A-Za-z0-9]{30,}|api_org_[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{30,}"
        r"|github_pat_\w{30,}|xox[abeprs]-\d[\w-]{9,}|wandb_v1_\w{20,}|dapi[0-9a-f]{32}"
        r"|\b(?:AKIA|ASIA)[A-Z0-9]{16}|\bAIza[\w-]{35}|\bya29\.[\w-]{20,}"
        r"|\beyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)",
        _always,
    ),
    (
        r"(?:\b|\\n|%3D|%20|\x1b\[[0-9;]*m)"
        r"((?:glpat-|sk-|sk_live_|nvapi-|tk_)[\w-]{20,}|pypi-[\w-]{40,})",
        _is_random,
    ),
    (r"hooks\.slack\.com/(?:services|workflows|triggers)/([\w/]+)", _always),
    (r"discord(?:app)?\.com/api/(?:v\d+/)?webhooks/\d+/([\w-]+)", _always),
    (r"/open-apis/bot/(?:v2/)?hook/([\w-]+)", _always),  # Feishu and Lark.
)
_RULES: tuple[_Rule, ...] = (
    *_TOKEN_RULES,
    (
        r"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----"
        r"(?:((?s:.*?))-----END|((?:(?:\s|\\n)+[\w+/=]{16,})+))",
        _always,
    ),
    (
        rf"(?i:authorization{_IS}\\?[\"']?(?:(?:bearer|basic|token) +)?)([^\x00-\x20\"'`\\,;]+)",
        _is_credential,
    ),
    (rf"(?i:\bcookie){_IS}\\?[\"']?([\w.-]+=[^\x00\r\n\"'\\]{{4,}})", _always),
    (r"(?i:\bbearer) +([\w.~+/=-]{16,})", _is_random),
    (r"\w://[^\x00-\x20/:@\"']*:([^\x00-\x20/\"']+)@", _always),
    (r"\w://([\w-]{20,})@", _is_random),
    (r"(?:\s-u|--user) +[\w.@-]+:([^\x00-\x20\"']{8,})", _is_random),
    (rf"(?i:[?&;](?:x-amz-|x-goog-)?(?:signature|sig)=){_URL_VALUE}", _is_signature),
    (rf"(?i:[?&;](?:key|auth)=){_URL_VALUE}", _is_long_and_random),
    (r"(?:wandb login(?: --\w+)*|wandb: .*API key[^:\n]*:) +([\w-]{32,})", _is_random),
    (rf"\b[A-Z][A-Z0-9_]*_(?:KEY|PAT|AUTH|TOKEN_\d+){_IS}{_VALUE}", _is_long_and_random),
    (rf"(?i:--[\w-]*{_SECRET_NAME})['\"]?,? +{_VALUE}", _is_secret_setting),
    (rf"(?i:[\w-]*{_SECRET_NAME})(?:{_IS}| \.{{3,}} ){_VALUE}", _is_secret_setting),
)
# How much of a match and of its surroundings a rule's test looks at.
_CONTEXT = 200


def mask_secrets(text: str) -> str:
    """Return `text` with what looks like a credential replaced by `[masked]`; lines stay put."""
    return replace_secrets(text, lambda secret: MASK + "\n" * secret.count("\n"))


def replace_secrets(
    text: str, replacement: Callable[[str], str], *, only_tokens: bool = False
) -> str:
    """Replace each secret, or with `only_tokens` each that has a known issuer's prefix."""
    data = text.encode(errors="surrogatepass")
    if not _any_rule().search(data):
        return text
    rules = _TOKEN_RULES if only_tokens else _RULES
    spans: list[list[int]] = []
    for start, end in sorted(span for rule in rules for span in _secret_spans(data, rule)):
        if spans and start <= spans[-1][1]:
            spans[-1][1] = max(end, spans[-1][1])
        else:
            spans.append([start, end])
    pieces, done = [], 0
    for start, end in spans:
        pieces += [data[done:start], replacement(_decoded(data[start:end])).encode()]
        done = end
    return b"".join([*pieces, data[done:]]).decode(errors="surrogatepass")


def _secret_spans(data: bytes, rule: _Rule) -> Iterator[tuple[int, int]]:
    pattern, is_secret = rule
    position = 0
    while match := _compiled(pattern).search(data, position):
        start, end = match.span(match.lastindex)
        found = _Candidate(
            before=re.sub(_COLOUR, "", _decoded(data[match.start() : start][-_CONTEXT:])),
            value=_decoded(data[start:end][:_CONTEXT]),
            after=_decoded(data[end : end + _CONTEXT]),
        )
        position = end
        if not _PLACEHOLDER.fullmatch(found.value.strip()) and is_secret(found):
            yield start, end
        elif end - start < _CONTEXT:
            # A harmless value may itself name a secret, as in `secret: password: hunter2`.
            position = max(start, match.start() + 1)


def _decoded(data: bytes) -> str:
    return data.decode(errors="replace")


@cache
def _compiled(pattern: str) -> Any:
    return re2.compile(pattern.encode())


@cache
def _any_rule() -> Any:
    """Most texts hold no candidate, and one pass says so."""
    options = re2.Options()
    options.never_capture = True
    return re2.compile("|".join(pattern for pattern, _ in _RULES).encode(), options)
