import pytest

from tests.slurm.site import Site


@pytest.fixture(scope="module")
def site(slurm, start_server):
    with slurm.entered(), start_server(env=slurm.env) as server:
        yield Site(slurm, server)
        slurm.cancel_all()
