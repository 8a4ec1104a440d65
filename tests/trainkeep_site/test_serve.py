"""The real processes."""

import json
import os
import socket

import psutil
import pytest

from tests.support.databases import new_sqlite
from tests.support.sign_in import assert_static_files_load, signed_in
from tests.support.waiting import wait_until
from tests.trainkeep_site.checkpoints import await_verified, register


def family(server):
    root = psutil.Process(server.process.pid)
    return [root, *root.children(recursive=True)]


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_the_printed_password_signs_in_and_the_pages_have_their_files(server):
    with signed_in(server.url, server.admin_password) as browser:
        assert_static_files_load(browser, server.url)


def test_the_web_process_never_loads_torch(server):
    await_verified(server, register(server, "no-torch"))

    for process in server.child("web").children():
        assert not [each.path for each in process.memory_maps() if "torch" in each.path]


def test_doctor_is_content_with_a_running_service(server):
    server.wait_until(lambda: server.command("doctor", "beat", check=False).returncode == 0)

    report = json.loads(server.command("doctor", "--json").stdout)

    said = {finding["check"]: finding["message"] for finding in report["checks"]}
    assert report["ok"] and said["storage"] == f"{server.storage_root} can be read"
    assert "computes on cpu" in str(report)


def test_doctor_names_each_part_that_is_down(command, tmp_path):
    assert "there is no installation" in command("doctor", check=False).stderr
    new_sqlite(tmp_path / "own/trainkeep.sqlite3")
    (tmp_path / "own/trainkeep.toml").write_text("[recipes.misspelt]\ncomand = 'train'")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        env = {
            "REDIS_URL": f"redis://127.0.0.1:{closed.getsockname()[1]}",
            "TRAINKEEP_STORAGE_ROOTS": f"{tmp_path}/unmounted,{tmp_path}/own/trainkeep.toml",
        }
        parts = ["config", "broker", "workers", "beat", "storage"]
        done = command("doctor", "database", *parts, env=env, check=False)

    assert done.returncode == 1
    assert [line.split()[:2] for line in done.stdout.splitlines()] == [
        ["ok", "database"],
        *(["failed", part] for part in (*parts, "storage")),
    ]


def test_killed_children_come_back_and_sigterm_ends_them_all(start_server):
    with start_server(env={"TRAINKEEP_LOG_FORMAT": "json"}) as server:
        assert {os.getpgid(each.pid) for each in family(server)} == {server.process.pid}
        before = family(server)
        for name in ("web", "worker", "beat"):
            server.child(name).kill()

        await_verified(server, register(server, "revived"))

        wait_until(lambda: server.child("beat"))
        everyone = before + family(server)
        server.process.terminate()
        assert server.process.wait(60) == 0
        wait_until(lambda: all(map(gone, everyone)))
        lines = [json.loads(line) for line in server.log.splitlines() if line.startswith("{")]
        assert "worker ended with status -9; starting it again" in [x["message"] for x in lines]


def test_without_redis_work_waits_and_no_child_outlives_a_killed_serve(start_server, redis):
    redis.stop()
    try:
        with start_server(env={"REDIS_URL": redis.url}) as server:
            checkpoint = register(server, "no-broker")
            assert server.get("runs/no-broker/resume/").json()["skipped"][0]["id"] == checkpoint
            redis.start()
            await_verified(server, checkpoint)
            assert server.get("runs/no-broker/resume/").json()["checkpoint"]["id"] == checkpoint

            redis.stop()
            everyone = family(server)
            server.process.kill()
            wait_until(lambda: all(map(gone, everyone)))
    finally:
        redis.stop()
        redis.start()


def test_a_taken_port_or_data_directory_is_named(server, command):
    port = command("serve", "--port", server.port, check=False)
    web = server.command("web", "--port", server.port, check=False)
    directory = server.command("serve", "--port", 0, check=False)

    assert port.returncode == web.returncode == directory.returncode == 1
    assert f"cannot listen on 127.0.0.1:{server.port}" in port.stderr
    assert web.stderr == port.stderr.replace("trainkeep serve", "trainkeep web")
    assert "another `trainkeep serve` is using" in directory.stderr


@pytest.mark.parametrize(
    "name, value",
    [
        ("DATABASE_URL", "mysql://db"),
        ("TRAINKEEP_LOG_FORMAT", "xml"),
        ("TRAINKEEP_REQUESTS_PER_MINUTE", "many"),
        ("TRAINKEEP_PUBLIC_URL", "trainkeep.example"),
        ("TRAINKEEP_OIDC_ISSUER", "https://sso.invalid"),
        ("TRAINKEEP_SECRET_KEY_FILE", "no-such-file"),
    ],
)
def test_a_bad_setting_stops_a_command_with_one_line_that_names_it(command, name, value):
    done = command("migrate", env={name: value}, check=False)

    assert done.returncode == 1
    assert name in done.stderr and done.stderr.count("\n") == 1
