"""A write is judged by its effect: only on-call lessens taint, and a limited token stays home."""

import pytest

from kb.models.fleet import Node
from tests.registry.story import Story, write_weights


@pytest.fixture
def as_caller(story, api_as):
    def teller(role, runs=None):
        other = Story(api_as(role, runs), story.run_jobs, story.root)
        other.origin, other.serial, other.files = story.origin, story.serial, story.files
        return other

    return teller


def status_of(teller, method, route, body):
    return getattr(teller.api, method)(f"/api/v1/{route}", body).status_code


@pytest.mark.parametrize("change", [{"nodes": ["n7"]}, {"resumed_from": None}])
def test_a_trainer_cannot_edit_an_attempt_out_of_its_taint(story, as_caller, change):
    parent = story.save(100, 1, story.start(0, "base", ["n9"]), "base")
    attempt = story.start(2, resumed_from=parent)
    saved = story.save(200, 3, attempt)
    story.incident("sdc", 3.5, run=None, nodes=["n1" if "nodes" in change else "n9"])
    route = f"runs/llm/attempts/{attempt}/"

    assert status_of(as_caller("trainer"), "patch", route, change) == 403
    assert saved in story.tainted()

    as_caller("oncall").send("patch", route, change)
    assert saved not in story.tainted()


def test_a_trainer_cannot_take_the_bad_node_off_an_attempt_before_it_saves(story, as_caller):
    attempt = story.start(0)
    story.incident("sdc", 1, run=None, nodes=["n1"])

    route = f"runs/llm/attempts/{attempt}/"
    assert status_of(as_caller("trainer"), "patch", route, {"nodes": ["n2"]}) == 403


def test_a_trainer_cannot_invent_a_start_in_the_middle_of_the_faulty_attempt(story, as_caller):
    attempt = story.start(0)
    saves = {story.save(100, 1, attempt), story.save(200, 3, attempt)}
    story.incident("numerics", 2.5)

    body = {"nodes": ["n1"], "started_at": story.at(2)}
    assert status_of(as_caller("trainer"), "post", "runs/llm/attempts/", body) == 403
    assert story.tainted() == saves


def test_a_trainers_late_spool_moves_the_taint_on_the_record(story, as_caller):
    trainer = as_caller("trainer")
    clean = trainer.save(100, 1, trainer.start(0))
    incident = story.incident("numerics", 4.5)

    spoiled = trainer.save(200, 4, trainer.start(3, resumed_from=clean))

    assert story.tainted() == {spoiled}
    notes = [row["text"] for row in story.get(f"incidents/{incident}/timeline/")["results"]]
    assert "A report that arrived late moved this incident's taint off 1 checkpoint." in notes


@pytest.mark.parametrize("how", ["logged", "crash", "edited"])
@pytest.mark.parametrize(("cause", "state"), [("sdc", "quarantined"), ("gpu", "suspect")])
def test_what_a_limited_token_says_of_a_node_waits_for_on_call(story, as_caller, how, cause, state):
    theirs = story.save(100, 1, story.start(0, "other", ["n5"]), "other")
    limited = as_caller("trainer", ["llm"])
    limited.start(0)

    if how == "edited":
        incident = limited.incident("unknown", 2)
        limited.send("patch", f"incidents/{incident}/", {"cause": cause, "nodes": ["n5"]})
    else:
        source = {"source": "crash"} if how == "crash" else {}
        incident = limited.incident(cause, 2, nodes=["n5"], **source)

    assert (story.resume_id("other"), story.resume("other")["exclude_nodes"]) == (theirs, [])
    assert Node.objects.get(name="n5").state == "in_service"
    assert story.resume()["exclude_nodes"] == ["n5"]
    assert status_of(limited, "post", f"incidents/{incident}/confirm/", {}) == 403

    as_caller("oncall").send("post", f"incidents/{incident}/confirm/")
    assert Node.objects.get(name="n5").state == state
    assert (theirs in story.tainted()) == (cause == "sdc")


def test_a_limited_token_cannot_add_a_node_to_a_confirmed_incident(story, as_caller):
    story.start(0)
    incident = story.incident("sdc", 2, nodes=["n1"])

    limited, change = as_caller("trainer", ["llm"]), {"nodes": ["n1", "n5"]}
    assert status_of(limited, "patch", f"incidents/{incident}/", change) == 403


def test_a_limited_crash_report_gains_no_reach_by_joining_another(story, as_caller):
    story.start(0)
    story.incident("gpu", 2, nodes=["n1"], source="crash")

    as_caller("trainer", ["llm"]).incident("gpu", 2.01, nodes=["n2"], source="crash")

    assert dict(Node.objects.values_list("name", "state")) == {"n1": "suspect", "n2": "in_service"}


@pytest.mark.parametrize("place", ["same", "inside", "around", "link"])
def test_a_limited_token_cannot_register_another_runs_files(story, as_caller, root, place):
    path = story.files[story.save(100, 1, run="other")]
    (root / "link").symlink_to(path.parent)
    uri = {"same": path.parent, "inside": path, "around": root, "link": root / "link"}[place]
    limited = as_caller("trainer", ["llm"])
    own = limited.save(1, 1)

    body = {"run": "llm", "step": 2, "uri": str(uri)}
    assert status_of(limited, "post", "checkpoints/", body) == 403
    assert status_of(limited, "post", f"checkpoints/{own}/copies/", {"uri": str(uri)}) == 403


def test_a_limited_token_registers_beside_another_runs_files(story, as_caller):
    beside = story.files[story.save(100, 1, run="other")].parent.with_name("mine")
    write_weights(beside / "model.safetensors", 5)

    body = {"run": "llm", "step": 2, "uri": str(beside)}
    assert status_of(as_caller("trainer", ["llm"]), "post", "checkpoints/", body) == 201


@pytest.mark.parametrize(
    "log",
    [
        "RuntimeError: CUDA error: uncorrectable ECC error encountered",
        "NVRM: Xid (PCI:0000:3b:00): 48, pid=1, An uncorrectable double bit error (DBE) has been",
        "NVRM: Xid (PCI:0000:3b:00): 95, pid=1, Uncontained: FBHUB. RST: Yes, D-RST: No",
    ],
)
def test_a_detected_ecc_error_taints_nothing(story, log):
    saved = story.save(100, 1, story.start(0))

    body = {"title": "Exit 1", "run": "llm", "source": "crash", "log": log}

    assert story.send("post", "incidents/", body)["cause"] == "gpu_memory"
    assert story.resume_id() == saved
