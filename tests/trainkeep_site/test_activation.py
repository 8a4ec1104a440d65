"""A restored or copied installation leaves the outside world alone until it is activated."""

import json
import shutil
import subprocess
from datetime import timedelta
from http.server import HTTPServer
from pathlib import Path

import pytest
from django.utils import timezone

from kb.models.run import Run
from registry.models.checkpoint import Copy
from registry.retention.deletion import enforce
from tests.kb.test_notifications import Hook, serving
from tests.registry.story import Story
from tests.support.databases import new_postgres
from trainkeep_site.core.models.installation import Installation
from workers.drills.scratch import Scratch

pytestmark = pytest.mark.slow

RELEASE_1_0 = Path(__file__).parents[1] / "compatibility" / "release_1_0"


def mark_restored():
    Installation.objects.create(pk=1, restored_at=timezone.now())


class World:
    """Checkpoints, a webhook, and commands that each leave a file behind."""

    def __init__(self, story, hook, directory):
        self.story, self.hook, self.directory = story, hook, directory
        url = f"http://127.0.0.1:{hook.server_port}/"
        story.send("post", "channels/", {"name": "pager", "kind": "webhook", "target": url})
        attempt = story.start(0)
        self.saved = [story.save(step, step + 1, attempt) for step in range(12)]
        story.send("patch", "runs/llm/policy/", {"delete_enabled": True, "grace_seconds": 0})

    def queue_work(self):
        send = self.story.send
        send("post", f"checkpoints/{self.saved[-1]}/drills/", {"kind": "resume", "recipe": "toy"})
        self.story.incident("sdc", 0, run=None, nodes=["n9"])
        day = send("post", "game-days/", {"run": "llm", "scenarios": ["kill_node"]})
        route = f"game-days/{day['id']}/scenarios/kill_node/inject/"
        send("post", route, {"node": "n1", "by_command": True})
        self.enforce_retention()

    def enforce_retention(self):
        for _ in ("the grace period begins", "it is over"):
            enforce(Run.objects.get(name="llm"))

    def effects(self):
        found = {path.stem for path in self.directory.glob("*.ran")}
        if self.hook.received:
            found.add("notification")
        if not all(self.story.files[each].exists() for each in self.saved):
            found.add("deletion")
        return found


@pytest.fixture
def world(api, run_jobs, tmp_path, settings, monkeypatch):
    settings.STORAGE_ROOTS = [str(tmp_path)]
    (tmp_path / "trainkeep.toml").write_text(f"""
        node_commands.quarantine = "touch {tmp_path}/node_command.ran"
        game_day.kill_node = "touch {tmp_path}/injection.ran"
        recipes.toy.command = ["touch", "{tmp_path}/recipe.ran"]
    """)
    monkeypatch.setenv("TRAINKEEP_CONFIG", str(tmp_path / "trainkeep.toml"))
    with serving(HTTPServer(("127.0.0.1", 0), Hook)) as hook:
        yield World(Story(api, run_jobs, tmp_path), hook, tmp_path)


def test_the_original_does_the_work_that_was_queued(world, run_jobs):
    world.queue_work()
    assert not world.story.send("post", "installation/activate/")["was_inactive"]
    run_jobs()

    assert world.effects() == {"deletion", "injection", "node_command", "notification", "recipe"}


@pytest.mark.parametrize("worker_ran_while_inactive", [True, False])
def test_work_queued_in_the_backup_never_fires(world, run_jobs, worker_ran_while_inactive):
    world.queue_work()
    mark_restored()
    if worker_ran_while_inactive:
        run_jobs()
        world.enforce_retention()
        run_jobs()
        assert world.story.get("runs/llm/retention/")["delete"] == []

    answer = world.story.send("post", "installation/activate/")
    run_jobs()

    assert world.effects() == set()
    assert answer == {"was_inactive": True, "nodes_to_check": ["n9"]}
    assert {world.story.checkpoint(each)["status"] for each in world.saved} == {"verified"}


def test_once_activated_it_acts_on_what_is_new(world, run_jobs):
    mark_restored()
    world.story.send("post", "installation/activate/")
    world.queue_work()
    run_jobs()

    assert world.effects() == {"deletion", "injection", "node_command", "notification", "recipe"}


def test_a_grace_period_that_ran_out_in_the_backup_starts_again(world, run_jobs):
    world.story.send("patch", "runs/llm/policy/", {"grace_seconds": 3600})
    run_jobs()
    assert Copy.objects.exclude(delete_after=None).update(
        delete_after=timezone.now() - timedelta(days=1)
    )
    mark_restored()

    world.story.send("post", "installation/activate/")
    world.enforce_retention()
    run_jobs()

    assert world.effects() == set()
    assert Copy.objects.filter(delete_after__gt=timezone.now()).exists()


def test_a_drill_with_a_recipe_is_refused_and_one_that_only_reads_is_not(world, api):
    mark_restored()
    route = f"/api/v1/checkpoints/{world.saved[-1]}/drills/"

    refused = api.post(route, {"kind": "resume", "recipe": "toy"})

    assert refused.status_code == 409 and "restored from a backup" in refused.text
    assert api.post(route, {"kind": "load"}).status_code == 202


def test_pages_show_a_banner_whose_button_only_an_admin_gets(client, make_user, api):
    mark_restored()
    client.force_login(make_user("oncall", "oncall"))
    page = client.get("/runs/").text
    assert "restored from a backup" in page and "/installation/activate/" not in page
    assert "trainkeep_active 0.0" in api.get("/metrics").text

    client.force_login(make_user("admin", "admin"))
    assert "/installation/activate/" in client.get("/runs/").text
    client.post("/installation/activate/")

    assert "restored from a backup" not in client.get("/runs/").text
    assert api.get("/api/v1/installation/").json() == {"active": True, "reason": None}


def state(command, *arguments, **options):
    (check,) = json.loads(command("doctor", "active", "--json", *arguments, **options).stdout)[
        "checks"
    ]
    return check["state"]


def test_a_backup_of_1_0_is_inactive_until_the_command_and_so_is_a_copy(command, tmp_path):
    assert "trainkeep activate" in command("restore", RELEASE_1_0 / "backup.tar.gz").stdout
    assert state(command) == "warning"
    command("activate")
    shutil.copytree(tmp_path / "own", tmp_path / "copy")

    assert state(command) == "ok"
    assert "copied or moved" in command("doctor", "active", f"--data-dir={tmp_path}/copy").stdout

    # As on another machine: the same path, and other files.
    (tmp_path / "own").rename(tmp_path / "original")
    (tmp_path / "copy").rename(tmp_path / "own")
    assert state(command) == "warning"


def test_a_dump_of_postgresql_loaded_elsewhere_is_inactive(command, postgres, programs):
    original = {"DATABASE_URL": new_postgres(postgres)}
    copy = {"DATABASE_URL": postgres.create_database()}
    command("migrate", env=original)
    dump = subprocess.check_output([programs("pg_dump"), original["DATABASE_URL"]])
    subprocess.run([programs("psql"), "-q", copy["DATABASE_URL"]], input=dump, check=True)

    assert (state(command, env=original), state(command, env=copy)) == ("ok", "warning")


def test_a_copied_scratch_directory_does_not_name_the_originals_slurm_job():
    original, copy = (Scratch(Path(root, "scratch/drill-1")) for root in ("/data", "/copy"))
    assert original.job_name != copy.job_name
