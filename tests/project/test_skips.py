"""Where ../shared is present, a test that skips for want of it fails the run."""

import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT

WANTING = """
import pytest
from tests.support import DATA, needs_shared

@needs_shared
def test_marked():
    (DATA / "gone.json").read_text()

def test_by_hand():
    pytest.skip(f"needs {DATA / 'gone.json'}")

@pytest.mark.parametrize("file", list(DATA.glob("*.json")))
def test_by_listing(file):
    pass

def test_for_another_reason():
    pytest.skip("needs a GPU")
"""


@pytest.mark.parametrize(
    ("present", "outcome"), [(False, "4 skipped in"), (True, "2 failed, 1 skipped, 1 error in")]
)
def test_a_skip_for_want_of_the_third_party_data(tmp_path, present, outcome):
    tests = tmp_path / "clone/tests"
    tests.mkdir(parents=True)
    for name in ("__init__.py", "conftest.py", "support.py"):
        shutil.copy(ROOT / "tests" / name, tests)
    (tests / "test_wanting.py").write_text(WANTING)
    if present:
        (tmp_path / "shared").mkdir()
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q"], cwd=tests.parent, capture_output=True, text=True
    )
    assert outcome in done.stdout.splitlines()[-1]
    assert (done.returncode != 0) == present
