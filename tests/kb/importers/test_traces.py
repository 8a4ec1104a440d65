"""The InfiniteHBD trace and kernel logs."""

import json

import pytest
from django.core.exceptions import ValidationError

from kb.models.fleet import Fleet, Node
from kb.models.incident import Incident
from tests.support.server import clean_environment, trainkeep

FLEET = {"fleet": "hbd", "nodes": 400, "start": "2024-03-30"}
KERNEL = """\
Mar  1 2025 00:00:00 g1 kernel: mlx5_core 0000:1a:00.0 ib0: Link down
Mar  1 2025 00:00:04 g1 kernel: mlx5_core 0000:1a:00.0 ib0: Link up
Mar  1 2025 00:00:09 g1 cron[9]: ERROR: could not reach the nfs helper
Mar  2 2025 10:00:00 g1 kernel: NVRM: Xid (PCI:0000:9b:00): 79, GPU has fallen off the bus.
Mar  2 2025 10:00:02 g2 kernel: NVRM: Xid (PCI:0000:07:00): 13, pid=4, Graphics Exception
Mar  2 2025 10:00:11 g1 kernel: nvidia-nvswitch0: SXid (PCI:0000:05:00.0): 20034, Fatal, Link 1
Mar  9 2025 10:00:00 g1 kernel: NVRM: Xid (PCI:0000:9b:00): 48, pid=5, double bit error
"""


def trace(*events):
    return json.dumps(
        [
            {"node_id": node, "event_time": day, "event_type": kind, "fault_type": {"Class": "GPU"}}
            for node, day, kind in events
        ],
        indent=1,
    )


def test_the_real_trace_gives_the_published_figures(load, shared, api):
    data = (shared / "data/infinitehbd/fault_trace.json").read_bytes()
    assert load("infinitehbd", data, **FLEET).summary == "584 faults on 231 nodes make 582 outages."
    before = list(Incident.objects.order_by("id").values())
    assert load("infinitehbd", data, **FLEET).incidents.unchanged == 584
    assert list(Incident.objects.order_by("id").values()) == before

    figures = api.get("/api/v1/fleets/hbd/reliability/").json()
    assert (figures["failures"], figures["nodes_down"]["p99"]) == (582, 31)
    mtbf = [figures["node_mtbf_days"], *figures["node_mtbf_ci95_days"]]
    assert [round(days, 1) for days in mtbf] == [234.3, 216.0, 254.6]
    assert round(figures["repair_hours"]["median"], 1) == 20.4
    assert not Node.objects.exclude(state="in_service").exists()
    causes = dict(Incident.objects.values_list("title", "cause"))
    assert causes["GPU: GPU DBE(Double Bit ECC) > Threshold"] == "gpu_memory"
    assert causes["Parameter Plane Cable: Link Down"] == "network"
    assert causes["Stress Test Failure: Unknown Error"] == "unknown"


def test_a_trace_that_has_grown_ends_its_open_faults(load):
    events = [("a", 1, "fault_start"), ("b", 2, "fault_start"), ("b", 2, "fault_end")]
    load("infinitehbd", trace(*events), **FLEET)
    outcome = load("infinitehbd", trace(*events, ("a", 3.5, "fault_end")), **FLEET)
    assert vars(outcome.incidents) == {"created": 0, "updated": 1, "unchanged": 1}
    assert (
        Fleet.objects.get().spans.latest("until").until.isoformat() == "2024-04-02T12:00:00+00:00"
    )
    with pytest.raises(ValidationError, match="already has the trace, starting at 2024-03-30"):
        load("infinitehbd", trace(*events), **FLEET | {"start": "2024-01-01"})


@pytest.mark.parametrize(
    ("content", "options", "reason"),
    [
        (trace(("a", 1, "fault_end")), {}, "Line 2: a fault of a ends, but none"),
        (trace(("a", 1, "fault_start"), ("a", -1, "fault_end")), {}, "Line 10: event_time"),
        (trace(("a", 1, "boom")), {}, "neither fault_start nor fault_end"),
        (trace(("a", 1, "fault_start"))[:-9], {}, "not valid JSON"),
        ('{"GPU": 3}', {}, "Is this fault_trace.json"),
        ("[]", {}, "no events"),
        (trace(("a", 1, "fault_start"), ("b", 1, "fault_start")), {"nodes": 1}, "names 2 nodes"),
        ("[]", {"nodes": None}, "Give the fleet's size"),
        ("[]", {"start": "01/02/2024"}, "day or the month first"),
    ],
)
def test_a_bad_trace_is_refused_whole(load, content, options, reason):
    with pytest.raises(ValidationError, match=reason):
        load("infinitehbd", content, **FLEET | options)
    assert not Fleet.objects.exists()


def test_a_kernel_log_gives_one_incident_a_fault(load):
    load("dmesg", KERNEL)
    found = Incident.objects.order_by("occurred_at")
    assert [(i.cause, [node.name for node in i.nodes.all()], i.details["xids"]) for i in found] == [
        ("gpu", ["g1"], ["SXid 20034", "Xid 79"]),
        ("software", [], ["Xid 13"]),
        ("gpu_memory", ["g1"], ["Xid 48"]),
    ]
    assert "fallen off the bus" in found[0].evidence.get().text
    assert not Node.objects.exclude(state="in_service").exists()

    # The ring buffer has dropped its first lines, and the clock has drifted.
    later = "".join(KERNEL.splitlines(keepends=True)[4:]).replace("10:00:00", "10:00:01")
    assert vars(load("dmesg", later).incidents) == {"created": 0, "updated": 0, "unchanged": 3}


def test_a_kernel_log_may_need_its_host_and_its_boot(load, shared):
    data = (shared / "data/dmesg/dmesg-xid-79-sxid-20034.log").read_bytes()
    with pytest.raises(ValidationError) as refusal:
        load("dmesg", data)
    assert set(refusal.value.message_dict) == {"node", "boot"}
    load("dmesg", data, node="g9", boot="2025-01-01")
    incident = Incident.objects.get()
    assert (incident.cause, f"{incident.occurred_at:%F %T}") == ("gpu", "2025-03-20 11:49:01")


@pytest.mark.slow
def test_the_commands(tmp_path):
    def run(*arguments, **options):
        env = {**clean_environment(), "TRAINKEEP_DATA_DIR": str(tmp_path / "data")}
        return trainkeep(*arguments, env=env, check=False, **options)

    (tmp_path / "trace.json").write_text(trace(("a", 1, "fault_start"), ("a", 2, "fault_end")))
    command = ["import", "infinitehbd", str(tmp_path / "trace.json"), "--fleet", "hbd"]
    refused = run(*command, "--start", "2024-03-30")
    assert refused.returncode == 1 and "--nodes: Give the fleet's size" in refused.stderr
    assert "hbd: 1 new" in run(*command, "--start", "2024-03-30", "--nodes", "4").stdout
    assert run("export", "csv", "-o", str(tmp_path / "all.csv")).returncode == 0
    again = run("import", "csv", str(tmp_path / "all.csv"), "--json")
    assert json.loads(again.stdout)["incidents"] == {"created": 0, "updated": 0, "unchanged": 1}
