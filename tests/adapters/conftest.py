import os

import pytest

from tests.adapters.helpers import numbered_store

# TRL reports each trainer that is made, unless told not to.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(scope="session", autouse=True)
def no_telemetry():
    """huggingface_hub may have read the variable before this file set it."""
    from huggingface_hub import constants

    constants.HF_HUB_DISABLE_TELEMETRY = True


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """On a busy machine, torch's threads spend far longer waiting for each other than tiny models take."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return numbered_store(tmp_path_factory.mktemp("numbered") / "store", 21)
