import pytest

from tests.support.server import clean_environment, trainkeep
from trainkeep_site.accounts.users import create_user

PASSWORD = "correct horse battery"


@pytest.fixture
def make_user(db):
    def make(username="ada", role="oncall"):
        return create_user(username=username, role=role, password=PASSWORD, actor="test")

    return make


@pytest.fixture
def command(tmp_path):
    """Run `trainkeep` on a data directory of the test's own."""

    def run(*arguments, env=None, **options):
        environment = {**clean_environment(), "TRAINKEEP_DATA_DIR": str(tmp_path / "own")}
        return trainkeep(*arguments, env={**environment, **(env or {})}, **options)

    return run
