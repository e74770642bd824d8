import os

import pytest
from hypothesis import HealthCheck, settings

import tokentint as tt
from tests.support import GPT2

os.environ.setdefault("OMP_NUM_THREADS", "1")  # Test processes run side by side, and the models are tiny.
# Should a test lose the address of its own S3 server, its requests still stay on this machine.
os.environ |= {"AWS_ENDPOINT_URL": "http://127.0.0.1:9", "AWS_EC2_METADATA_DISABLED": "true"}
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports each trainer that is made.

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep stores and downloads out of the user's own cache folder."""
    os.environ["TOKENTINT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def gpt2():
    return tt.load_tokenizer(GPT2)


@pytest.fixture(scope="session")
def gpt2_folder(gpt2, tmp_path_factory):
    """For tests that start the command many times, and should not ask the hub each time."""
    folder = tmp_path_factory.mktemp("gpt2")
    gpt2.save(folder)
    return folder
