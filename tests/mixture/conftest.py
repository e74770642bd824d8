import pytest

from tests.mixture.project import Project
from tests.report.conftest import cli  # noqa: F401


@pytest.fixture(autouse=True)
def no_head_start(monkeypatch):
    """It changes the whole process, which here is pytest's."""
    monkeypatch.setattr("tokentint.cli.mix_command._begin_head_start", lambda *_: None)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """For tests that change nothing."""
    project = Project(tmp_path_factory.mktemp("mixture"))
    project.build()
    return project
