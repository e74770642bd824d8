import pytest

from tests.adapters.helpers import numbered_store


@pytest.fixture(scope="session", autouse=True)
def no_telemetry():
    """huggingface_hub may have read HF_HUB_DISABLE_TELEMETRY before tests/conftest.py set it."""
    from huggingface_hub import constants

    constants.HF_HUB_DISABLE_TELEMETRY = True


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return numbered_store(tmp_path_factory.mktemp("numbered") / "store", 21)
