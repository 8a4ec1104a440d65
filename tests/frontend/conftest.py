import pytest
from django.db import transaction
from django.test import Client

from tests.frontend.site_map import fill_site
from trainkeep_site.accounts.users import create_user


@pytest.fixture(scope="module")
def _filled(django_db_setup, django_db_blocker):
    """Filled once for a module. Each test's own changes are still rolled back."""
    block = transaction.atomic()
    with django_db_blocker.unblock():
        block.__enter__()
    try:
        with django_db_blocker.unblock():
            pages = fill_site()
        yield pages
    finally:
        with django_db_blocker.unblock():
            transaction.set_rollback(True)
            block.__exit__(None, None, None)


@pytest.fixture
def pages(_filled, db):
    """{name: address} of every page, over the synthetic history."""
    return _filled


@pytest.fixture
def signed_in(db):
    def client_for(role, name=None):
        client = Client()
        client.force_login(create_user(username=name or role, role=role, password=None, actor="t"))
        return client

    return client_for


@pytest.fixture
def web(signed_in):
    return signed_in("admin")
