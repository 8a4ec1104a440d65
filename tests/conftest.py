"""Fixtures that every area shares."""

import contextlib
import gc
import os

import pytest
from django.conf import settings
from django.utils import timezone
from hypothesis.internal.conjecture import providers
from rest_framework.test import APIClient

from registry.importers import Options, import_file
from tests.kb.helpers import ok
from tests.support import databases, services
from tests.support.network import PrivateNetwork
from tests.support.paths import ROOT
from tests.support.server import Server
from tests.support.slurm import Slurm
from trainkeep_site.accounts.tokens import create_token
from trainkeep_site.core import jobs
from trainkeep_site.core.models.job import Job, Worker
from workers.runtime.handlers import run_handler
from workers.runtime.presence import Presence

SHARED = ROOT.parent / "shared"

# Hypothesis draws on the literals of whichever modules are loaded, so a seeded test's examples
# would depend on the tests that ran before it.
providers._get_local_constants = lambda: providers._local_constants


@pytest.fixture(scope="session")
def shared():
    """The folder of real checkpoints, logs and traces beside the checkout."""
    if not SHARED.is_dir():
        pytest.skip("needs the reference data in ../shared")
    return SHARED


@pytest.fixture
def api_as(db):
    """`api_as("trainer", runs=["a"])` is an in-process client with a real token of that role."""

    def client_for(role, runs=None):
        _, secret = create_token(name=role, role=role, runs=runs, actor="test")
        client = APIClient()
        client.credentials(HTTP_AUTHORIZATION=f"Bearer {secret}")
        return client

    return client_for


@pytest.fixture
def api(api_as):
    return api_as("admin")


@pytest.fixture
def load(db):
    """`load("csv", text, fleet="a")` imports in-process, and returns the outcome."""

    def load_file(format, content, preview=False, **options):
        data = content.encode() if isinstance(content, str) else content
        return import_file(format, data, Options(**options), actor="test", preview=preview)

    return load_file


@pytest.fixture
def log_incident(api):
    def post(title="Something broke", **fields):
        return ok(api.post("/api/v1/incidents/", {"title": title, **fields}), 201)

    return post


@pytest.fixture
def configure(tmp_path, monkeypatch):
    """Write the operator's trainkeep.toml."""

    def write(text):
        path = tmp_path / "trainkeep.toml"
        path.write_text(text)
        monkeypatch.setenv("TRAINKEEP_CONFIG", str(path))

    return write


@pytest.fixture(scope="session")
def healthy(tmp_path_factory):
    """A checkpoint at step 4 of a deterministic run. Do not change it."""
    from tests.client.drill import lab  # It imports torch.

    return lab.train(tmp_path_factory.mktemp("healthy"))[0]


@pytest.fixture
def run_jobs(db):
    """Run due jobs here and now until none is left, and return their kinds in order.

    `delayed=True` first makes every queued job due. A handler's crash fails the test.
    """

    def run(delayed=False):
        Presence("test", jobs.QUEUES).announce()
        needs = ["", *Worker.objects.get(name="test").offers]
        if delayed:
            Job.objects.filter(state=Job.State.QUEUED).update(run_after=timezone.now())
        kinds = []
        while True:
            ready = jobs.ready_jobs().filter(needs__in=needs)
            claims = (jobs.claim(ready.filter(queue=q), worker="test") for q in jobs.QUEUES)
            if not (lease := next(filter(None, claims), None)):
                return kinds
            run_handler(lease)
            kinds.append(lease.job.kind)
            assert len(kinds) < 10_000, f"{lease.job} never ends"

    return run


@pytest.fixture(scope="session")
def start_server(tmp_path_factory):
    """`with start_server(env=, storage_roots=, config=) as server:` runs a service of your own."""

    @contextlib.contextmanager
    def start(directory=None, **options):
        server = Server(directory or tmp_path_factory.mktemp("server"), **options)
        try:
            yield server.start()
        finally:
            server.stop()

    return start


@pytest.fixture(scope="session")
def server(start_server):
    """One real `trainkeep serve` that all tests share, so give your runs names of their own."""
    with start_server() as running:
        yield running


@pytest.fixture(scope="session")
def programs():
    """`programs("weed")` is its path."""
    return lambda name: _if_installed(services.find_program, name)


def _if_installed(find, *arguments):
    """Where something is missing the test skips, but not in CI."""
    try:
        return find(*arguments)
    except services.NotInstalled as missing:
        if os.environ.get("TRAINKEEP_TEST_REQUIRE_SERVICES"):
            raise
        pytest.skip(str(missing))


@pytest.fixture(scope="module")
def private_network(programs):
    """Puts the module's tests, and all that they start, in a network that has only loopback."""
    with contextlib.closing(_if_installed(PrivateNetwork)) as network, network.entered():
        yield


@pytest.fixture(scope="module")
def slurm(programs, request):
    """A real Slurm, with the module's SLURM_NODES nodes."""
    with _if_installed(Slurm, getattr(request.module, "SLURM_NODES", 4)) as cluster:
        yield cluster


def _running(service, programs):
    programs(service.program)
    with service() as running:
        yield running


@pytest.fixture(scope="session")
def postgres(programs):
    yield from _running(services.Postgres, programs)


@pytest.fixture(scope="session")
def redis(programs):
    yield from _running(services.Redis, programs)


@pytest.fixture(scope="module")
def s3_server(programs):
    """Not for the whole session: now and then a SeaweedFS spins on a core until it is stopped."""
    yield from _running(services.S3, programs)


@pytest.fixture
def s3(s3_server, monkeypatch):
    """The S3 server, with this process's boto3 pointed at it."""
    for name, value in s3_server.env.items():
        monkeypatch.setenv(name, value)
    return s3_server


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out the slow tests")
    parser.addoption(
        "--postgres",
        action="store_true",
        help="run only the tests that use the database in-process, and on PostgreSQL",
    )


def pytest_configure(config):
    gc.set_threshold(10_000)  # As the `trainkeep` command does.
    if config.getoption("--postgres"):
        os.environ["TRAINKEEP_TEST_POSTGRES"] = "1"  # For the processes that xdist starts.


def pytest_make_parametrize_id(val, argname):
    """Compressed bytes hold the time, and parallel workers must agree on each test's name."""
    return argname if isinstance(val, bytes) else None


def pytest_collection_modifyitems(config, items):
    if config.getoption("--quick"):
        items[:] = [item for item in items if not _is_slow(item)]
    if config.getoption("--postgres"):
        items[:] = [item for item in items if _uses_database(item)]


def pytest_collection_finish():
    """What is loaded by now stays loaded, and each full collection would spend a second on it."""
    gc.freeze()


def _is_slow(item):
    starts_processes = {"start_server", "programs", "launch", "command", "healthy", "live_server"}
    return item.get_closest_marker("slow") or starts_processes & set(item.fixturenames)


def _uses_database(item):
    if "slurm" in item.fixturenames:  # PostgreSQL cannot be reached from Slurm's network.
        return False
    if "live_server" in item.fixturenames:  # What a browser does is the same on both databases.
        return False
    return item.get_closest_marker("django_db") or {"db", "transactional_db"} & {*item.fixturenames}


@pytest.fixture(scope="session")
def django_db_modify_db_settings(request):
    database = settings.DATABASES["default"]
    if request.config.getoption("--postgres"):
        postgres = request.getfixturevalue("postgres")
        database["PORT"] = postgres.port
        databases.new_postgres(postgres, f"test_{database['NAME']}")
    else:
        databases.new_sqlite(database["TEST"]["NAME"])


@pytest.fixture(scope="session")
def django_db_keepdb():
    """Use the migrated copy that was just made."""
    return True
