"""The table of the ways' scores, and trainkeep's targets."""

from statistics import median

from benchmarks.recovery_parts.schedule import SHARES

START_SECONDS = 2
ETTR_POINTS = 1


def table(scores):
    """As Markdown, with a column for each way."""
    rows = {
        "faults survived unattended": lambda s: f"{len(s.survived)} of {len(s.outcomes)}",
        "culprits named": lambda s: f"{len(s.named)} of {len(s.with_culprit)}",
        "wrong nodes named": lambda s: s.wrongly_named,
        "final weights equal": lambda s: "yes" if s.equal_weights else "no",
        "ETTR": lambda s: f"{s.ettr:.1%}",
        "old ranks' end to new ranks, median": lambda s: _median(s.rank_gaps),
        "length of the run": lambda s: f"{s.minutes:.1f} min",
        "mean load average": lambda s: f"{s.load:.1f}",
    }
    for kind in SHARES:
        rows[f"{kind}: survived, median time"] = lambda s, kind=kind: _of_kind(s, kind)
    lines = [["", *scores], ["---"] * (len(scores) + 1)]
    lines += [[name, *map(cell, scores.values())] for name, cell in rows.items()]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def _median(seconds):
    return f"{median(seconds):.1f} s" if seconds else "-"


def _of_kind(score, kind):
    seconds = [each.seconds for each in score.survived if each.kind == kind]
    count = sum(each.kind == kind for each in score.outcomes)
    return f"{len(seconds)} of {count}" + (f", {_median(seconds)}" if seconds else "")


def outcome_targets(ours):
    """Each is (whether it is met, the target, what was measured). None depends on speed."""
    survived, count = len(ours.survived), len(ours.outcomes)
    named, culprits, wrong = len(ours.named), len(ours.with_culprit), ours.wrongly_named
    return [
        (survived == count, "every fault survived", f"{survived} of {count}"),
        (named == culprits, "the right node wherever one is at fault", f"{named} of {culprits}"),
        (not wrong, "never a wrong node", f"{wrong} wrong"),
        (ours.equal_weights, "final weights equal", "yes" if ours.equal_weights else "no"),
    ]


def timing_targets(ours, peer):
    """`peer` is ft_launcher's score, or None."""
    targets = [
        _started_soon("commands", ours.command_gaps),
        _started_soon("ranks", ours.rank_gaps),
        (
            abs(ours.reported_ettr - ours.ettr) * 100 <= ETTR_POINTS,
            f"reported ETTR within {ETTR_POINTS} point",
            f"{ours.reported_ettr:.1%} reported, {ours.ettr:.1%} measured",
        ),
    ]
    return [*targets, _no_slower(ours, peer)] if peer else targets


def _started_soon(what, gaps):
    soon = sum(gap <= START_SECONDS for gap in gaps)
    return (
        soon == len(gaps),
        f"new {what} started within {START_SECONDS} s of the old ones' end",
        f"{soon} of {len(gaps)}; median {_median(gaps)}, longest {max(gaps, default=0):.1f} s",
    )


def _no_slower(ours, peer):
    both = [
        (one.seconds, other.seconds)
        for one, other in zip(ours.outcomes, peer.outcomes, strict=True)
        if one.survived and other.survived
    ]
    mine, theirs = (sum(seconds) / len(both) for seconds in zip(*both, strict=True))
    wins = sum(one <= other for one, other in both)
    return (
        mine <= theirs,
        "no slower back to training than ft_launcher",
        f"mean {mine:.1f} s against {theirs:.1f} s; no slower on {wins} of {len(both)} faults",
    )
