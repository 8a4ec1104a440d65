"""Rows that the real sacct of the other tests never prints: damaged ones, and a newer version's."""

import re
import sys

import pytest

from trainkeep.slurm import commands
from trainkeep.slurm.accounting import Accounting
from trainkeep.slurm.node_events import NodeEvents

ROW = {
    **{"JobID": "7", "JobIDRaw": "7", "State": "NODE_FAIL", "NodeList": "g[1-4]"},
    **{"Submit": "100", "Start": "110", "End": "200", "FailedNode": "g3", "Restarts": "2"},
}


def test_rows_that_cannot_be_read_are_named_and_hold_up_no_others(monkeypatch):
    def answer(program, *arguments, timeout):
        if program != "sacct" or "--helpformat" in arguments:
            return ["FailedNode Restarts\n"] if program == "sacct" else []
        options = dict(each.split("=", 1) for each in arguments if "=" in each)

        def line(**changes):
            cells = ((ROW | changes).get(name, "") for name in options["--format"].split(","))
            return "".join(cell + options["--delimiter"] for cell in cells) + "\n"

        return [
            "sacct: warning\n",
            line(JobID="5")[:40] + "\n",
            line(JobID="6", End="soon"),
            line(),
        ]

    monkeypatch.setattr(commands, "read_lines", answer)
    complaints = []

    [row] = Accounting(complaints.append).ended_between(0, 300)

    assert [re.search("'(.*?)'", each)[1] for each in complaints] == ["sacct: warning", "5", "6"]
    assert (row.id, row.restart) == ("7", 2)
    assert NodeEvents(0, re.compile("x"), complaints.append).lost_under(row) == {"g3": 200}


def test_an_event_that_ended_while_its_node_stayed_out_goes_on(monkeypatch):
    """As between the two writes at a change of the cluster's size. g2 came back and left again."""

    def answer(program, *arguments, timeout):
        if program == "sinfo":
            return ["g1|drained|100|fan\n", "g2|down|300|fan\n", "g3|idle|Unknown|none\n"]
        return [f"g{n}|100|200|514|fan\n" for n in (1, 2, 3)] if "event" in arguments else []

    monkeypatch.setattr(commands, "read_lines", answer)

    outages = NodeEvents(0, re.compile("x"), print).outages(0)

    assert [(each.node, each.ended_at) for each in outages] == [
        ("g1", None),
        ("g2", 200),
        ("g3", 200),
    ]


def test_a_command_outlives_the_signals_for_the_trainer_but_not_its_timeout():
    signalled = "import os, signal; os.kill(os.getpid(), signal.SIGUSR1); print('RUNNING')"
    assert commands.ask(sys.executable, "-Sc", signalled, timeout=120) == "RUNNING\n"

    with pytest.raises(commands.SlurmUnavailable, match="did not answer"):
        commands.ask("sleep", "600", timeout=0.01)
