"""Which machine and rank wrote a line."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import PurePath

from trainkeep.diagnose.lines import Line, shape_of

_PREFIX_LENGTH = 300
HOST = r"[A-Za-z][\w.-]{0,62}[A-Za-z0-9]"
# Where a word could be anything, only one with a digit is taken for a host.
_NUMBERED = r"(?=[\w.-]{0,62}\d)" + HOST
_ANY_HOST = r"[A-Za-z0-9][\w.-]{0,62}"
_ADDRESS = r"\d{1,3}(?:\.\d{1,3}){3}"
_CLOCK = r"\d\d:\d\d:\d\d[\d.,+:Z-]{0,16}"

# In these places a word can only be a host.
_WRITERS = re.compile(
    rf"(?:{_CLOCK}\]? |^)({HOST}) kernel: |(?<![\w.-])({_ANY_HOST}):\d+:\d+ \[\d+\] "
    rf"|slurmstepd-({HOST}):|srun: error: ({HOST}): task|mlx\d: ({HOST}): got completion"
    rf"|(?i:\b(?:host|host_?name|node|node_?name))[\"']? *[=:] *[\"']?({_NUMBERED})(?![\w\[-])"
)
_LIKELY_WRITERS = [
    re.compile(pattern)
    for pattern in (
        rf"^\[({HOST}):\d+ *(?::\d+){{0,2}}\]",
        rf"{_CLOCK}\]? ({_NUMBERED})(?: |$)",
        rf"\] ({_NUMBERED}): ",
        rf"^\[?({_NUMBERED})(?:\]:? |: | \| )",
        rf"\[({_NUMBERED})[\]:/ ]",
        rf"(?i)\b(?:on|node|host|health.?check|prolog|epilog|nhc):? (?:node |host )?({_NUMBERED})"
        r"(?![\w/=-])",
        rf"(?i)\brank ?\d+ ?[(@]({_NUMBERED})",
        rf"\bnode/({HOST})|^({HOST}) login: ",
        rf"(?<![\w.-])({_NUMBERED}):? +(?:GPU|gpu) ?\d",
        rf"^({_ADDRESS}): ",
        rf"pid=\d+, ip=({_ADDRESS})\)",
    )
]
_NOT_A_HOST = re.compile(
    r"(?i)(?:gpu|node|worker)\d|(?-i:[IWEF])\d{3,4}"
    r"|(?:rank|default|trainer|cuda|cpu|step|epoch|iter|port|link|nvlink|pid|task|mc|psu?|xid|ib"
    r"|ibp|eth|bond|en[ops]|nvme|md|dm-|sm_?|fp|bf|int|float|x|ipv|ext|nfs|python|pcie?|numa|gen"
    r"|nvidia|nvidia-nvswitch|nvswitch|process-|thread-|tp|pp|dp|pg|ec|job|layer|stage|sha|utf-)"
    r"[\d.]+(?:[nspf]+\d+)*|s3|p(?:50|9[059])|[ahbv][128]00|mlx\d\w*|gpu-[0-9a-f]{8}-.*"
    r"|.*-(?:ost|mdt)[0-9a-f]{4}.*|ext\d-fs|localhost.*|.*\.(?:py|cc|cpp|cu|so|log|out|err|pt|txt)"
)
_RANKS = re.compile(
    r"(?i)\[rank ?(\d{1,6})\]|^ *(\d{1,6}): |\[\d+,(\d{1,6})\]<std"
    r"|(?<![a-z_])(?<!local )(?:global_)?rank[ =:_]{0,3}(\d{1,6})\b|\btask (\d{1,6}):"
)
_LOCAL_RANK = re.compile(r"\[default(\d{1,3})\]")
_SECTIONS = re.compile(
    rf"^(?:[^$#]{{0,80}}[$#+]|[$#+])? ?(?:ssh|pdsh -w|srun -w) (?:\w+@)?({HOST}) "
    rf"|^(?:\(\S{{1,40}}\) )?\W{{0,3}}[\w.-]{{1,40}}@({HOST})[: ][^$#]{{0,80}}[$#%] "
    rf"|^(?:NodeName=|Node: +|Name: +)({HOST})"
    r"|^(?:[=#*-]{2,}>?|[$#+]) *(?P<title>\S.{0,200})"
)
_NAMED = re.compile(rf"(?<![\w.-]){_NUMBERED}")
_FILE_RANK = re.compile(
    r"(?i)rank[_.-]?(\d{1,6})[^/]*$|(?:^|/)rank[_.-]?(\d{1,6})/(?![^/]*rank)|attempt_\d+/(\d+)/std"
    r"|workerlog\.(\d+)"
)
_FILE_NOISE = re.compile(
    r"(?i)(?:\.(?:log|out|err|txt|gz|xz|bz2|jsonl?|\d))+$|[_.-]?(?:rank|slurm|job)[_.-]?\d+[_.-]?"
    r"|[_.-]?(?:dmesg|syslog|kern|messages|journal)[_.-]?"
)
_FILE_HOST = re.compile(
    r"(?i)(?!s?xid|test|run|try|log|sample|case)[a-z][a-z0-9]*(?:-node)?[-\d]*\d"
)
_KERNEL_FILE = re.compile(r"(?i)dmesg|syslog|kern|messages|journal|rank")
_SUMMARY_HOST = re.compile(rf"\bhost +: ({HOST})")
_SUMMARY_RANK = re.compile(r"\brank +: (\d{1,6}) \(local_rank")
_INTERFACE = re.compile(rf"NCCL INFO (?:Bootstrap|NET/).*?:({_ADDRESS})<")


def host_of(line: Line) -> str | None:
    """Return the host that a line names as its writer or its subject."""
    if line.host:
        return line.host
    prefix = line.text[:_PREFIX_LENGTH]
    return _host_in(prefix) if _may_name_host(shape_of(prefix)) else None


@lru_cache(maxsize=4096)
def _may_name_host(shape: str) -> bool:
    return _host_in(shape) is not None


def _host_in(prefix: str) -> str | None:
    if match := _WRITERS.search(prefix):
        host = match[match.lastindex or 0]
        return None if host.startswith("localhost") else host
    for writer in _LIKELY_WRITERS:
        for match in writer.finditer(prefix):
            if is_host(host := match[match.lastindex or 0]):
                return host
    return None


def is_host(word: str) -> bool:
    """Tell a host's name from that of a device, a rank or a file."""
    return not _NOT_A_HOST.fullmatch(word)


def rank_of(line: Line) -> int | None:
    """Return the rank that wrote a line."""
    if line.rank and line.rank.isdecimal() and len(line.rank) < 8:
        return int(line.rank)
    match = _RANKS.search(line.text[:_PREFIX_LENGTH]) or _LOCAL_RANK.match(line.text)
    return int(match[match.lastindex or 0]) if match else None


def starts_section(line: Line, above: Line) -> tuple[bool, str | None]:
    """Say whether a line heads pasted output (`==> gpu07.log <==`, a prompt), and whose."""
    if above.text.endswith(("hostname", "hostname -s")) and re.fullmatch(HOST, line.text.strip()):
        return True, line.text.strip()
    match = _SECTIONS.match(line.text)
    if not match:
        return False, None
    if not match["title"]:
        return True, match[match.lastindex or 0]
    names = (_FILE_NOISE.sub("", word) for word in _NAMED.findall(match["title"]))
    host = next((name for name in names if _NAMED.fullmatch(name) and is_host(name)), None)
    # A command or a remark that names no machine is still on the same one.
    return host is not None or line.text[0] not in "$#+", host


def file_origin(name: str | None) -> tuple[str | None, int | None]:
    """Return the host and rank in a name such as `gpu07.dmesg` or `rank_3.log`."""
    if not name:
        return None, None
    rank = _FILE_RANK.search("/".join(PurePath(name).parts[-3:]))
    base = PurePath(name).name
    stem = _FILE_NOISE.sub("", base)
    # `run2.log` names no host, so only kernel and per-rank logs are taken to.
    named = _KERNEL_FILE.search(base) and _FILE_HOST.fullmatch(stem) and is_host(stem)
    return stem if named else None, int(rank[rank.lastindex or 0]) if rank else None


def placements(lines: Iterable[Line]) -> list[tuple[int | str, str]]:
    """Return each rank and IP address with its host, as far as the lines tell; the latest last."""
    return list(reversed(dict.fromkeys(reversed(list(_placements(lines))))))


def _placements(lines: Iterable[Line]) -> Iterator[tuple[int | str, str]]:
    summary_host = None
    for line in lines:
        text = line.text[:_PREFIX_LENGTH]
        if match := _SUMMARY_HOST.search(text):
            summary_host = match[1]
        elif summary_host and (match := _SUMMARY_RANK.search(text)):
            yield int(match[1]), summary_host
        elif "NCCL INFO" in text and (match := _INTERFACE.search(text)):
            if host := host_of(line):
                yield match[1], host
        elif (rank := rank_of(line)) is not None and (host := host_of(line)):
            yield rank, host
