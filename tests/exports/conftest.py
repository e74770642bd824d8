import pytest

from tests.adapters.helpers import numbered_store


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return numbered_store(tmp_path_factory.mktemp("numbered") / "store", 21)
