"""What pyproject.toml declares."""

import tomllib

from packaging.requirements import Requirement
from packaging.version import Version

from tests.support import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]


def core_requirements():
    return [Requirement(line) for line in PROJECT["dependencies"]]


def users_requirements():
    """The core requirements, and those of every extra that is not for tests."""
    extras = [
        lines for name, lines in PROJECT["optional-dependencies"].items() if not name.startswith("test")
    ]
    optional = [Requirement(line) for lines in extras for line in lines]
    return [each for each in (*core_requirements(), *optional) if each.name != "tokentint"]


def bound(requirement, operator):
    """The version after `operator`, such as ">=", or None."""
    return next((Version(part.version) for part in requirement.specifier if part.operator == operator), None)
