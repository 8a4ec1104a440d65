"""Turn the scans of a checkpoint's files into one report."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence

from trainkeep.formats.detect import holds_data
from trainkeep.verify.baseline import judge_against
from trainkeep.verify.basis import is_accepted
from trainkeep.verify.completeness import directories, judge_completeness
from trainkeep.verify.configuration import judge_configuration
from trainkeep.verify.file_result import FileResult
from trainkeep.verify.frameworks import format_of, judge_resume, note_unparsed
from trainkeep.verify.inventory import Inventory
from trainkeep.verify.lost_parts import judge_lost_parts
from trainkeep.verify.optimizers import judge_collapsed, judge_state
from trainkeep.verify.profiles import Profile, lists_its_files, make_profile
from trainkeep.verify.report import CheckedFile, Finding, Report, Severity, error, warning
from trainkeep.verify.steps import counters_of, judge_steps
from trainkeep.verify.values import judge_values

_MOST_OF_A_KIND = 25
_ORDER = ("error", "warning", "info")


def judge(
    inventory: Inventory,
    scans: Sequence[FileResult],
    baseline: Profile | Finding | None,
    step: int | None,
    same_layout: bool,
    accepted: Collection[str],
) -> Report:
    """`baseline` is a finding when it could not be read."""
    read = [scan for scan in scans if not scan.is_absent]
    report = Report(inventory.location.uri, format_of(read), step=counters_of(read).step)
    if report.step is None:
        report.step = inventory.step
    report.tensor_count = sum(len(scan.tensors) for scan in read)
    report.files = [
        CheckedFile(scan.path, scan.size, scan.digest, scan.version, scan.modified_at)
        for scan in read
        if scan.digest
    ]
    profile = report.profile = make_profile(read, inventory.step if step is None else step)
    if not inventory.location.is_file:
        profile["series"] = re.sub(r"\d+", "#", inventory.location.name)
        profile["lists_its_files"] = bool(inventory.expected) or lists_its_files(read)

    def findings() -> Iterator[Finding]:
        yield from inventory.findings({scan.path for scan in scans if scan.is_absent})
        for scan in read:
            yield from scan.findings
        yield from _unread_indexes(inventory, read)
        yield from judge_values(read)
        if read and all(scan.digest and not scan.size for scan in read):
            yield error("empty_file", read[0].path, "It is empty.")
        if not inventory.location.is_file:
            for directory in directories(read, inventory.present, inventory.location.name):
                yield from judge_completeness(directory)
        yield from judge_steps(read)
        yield from judge_state(read)
        yield from judge_configuration(read)
        yield from judge_lost_parts(
            inventory, read, None if isinstance(baseline, Finding) else baseline
        )
        if isinstance(baseline, Finding):
            yield baseline
        elif baseline is not None:
            yield from judge_against(profile, baseline, same_layout)
        else:
            yield from judge_collapsed(profile)
        yield from judge_resume(read, report.format)
        yield from note_unparsed(read)

    report.findings = settle(findings(), accepted)
    return report


def _unread_indexes(inventory: Inventory, scans: Sequence[FileResult]) -> Iterator[Finding]:
    """Where the file that lists the others is too large to read, only digests can vouch."""
    data = {scan.path for scan in scans if holds_data(scan.path)}
    if inventory.expected or (data and data <= inventory.published.keys()):
        return
    for scan in scans:
        is_unread = any(finding.code == "not_inspected" for finding in scan.findings)
        if is_unread and scan.format in ("dcp_metadata", "json"):
            message = "Without it, nothing shows which files belong here or that they are whole."
            yield warning("too_large", scan.path, message)


def compare_profiles(
    profile: Profile,
    baseline: Profile,
    *,
    same_layout: bool = True,
    accepted: Collection[str] = (),
) -> list[Finding]:
    """The findings that need a baseline, from two stored profiles and with no reading."""
    return settle(judge_against(profile, baseline, same_layout), accepted)


def settle(findings: Iterable[Finding], accepted: Collection[str]) -> list[Finding]:
    """Demote what was accepted, fold long runs of one kind into a count, and put errors first."""
    kept: dict[tuple[str, str | None, str | None], Finding] = {}
    counts: Counter[tuple[Severity, str]] = Counter()
    for finding in findings:
        if accepted and finding.severity != "info" and is_accepted(finding.to_dict(), accepted):
            finding = finding.as_note("accepted by an operator")
        place = (finding.code, finding.file, finding.tensor)
        if place not in kept:
            counts[finding.severity, finding.code] += 1
            if counts[finding.severity, finding.code] <= _MOST_OF_A_KIND:
                kept[place] = finding
    settled = list(kept.values())
    for (severity, code), count in counts.items():
        if count > _MOST_OF_A_KIND:
            message = f"And {count - _MOST_OF_A_KIND:,} more of this kind."
            settled.append(Finding(severity, code, None, None, message))
    return sorted(settled, key=lambda finding: _ORDER.index(finding.severity))
