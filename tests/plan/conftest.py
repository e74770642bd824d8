import pytest

from tests.plan.made import Maker


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    return Maker(tmp_path_factory.mktemp("stores"))
