"""The source stays easy to find one's way in, and the reference page stays current."""

import ast
import re
from collections import Counter

from scripts import make_reference
from tests.support import ROOT

SOURCE = ROOT / "src" / "tokentint"
FILES = [path for path in SOURCE.rglob("*.py") if not path.name.startswith("__")]


def repeated(names):
    return sorted(name for name, count in Counter(names).items() if count > 1)


def test_no_folder_has_over_14_files():
    folders = Counter(
        path.parent for top in (SOURCE, ROOT / "tests") for path in top.rglob("*") if path.is_file()
    )
    assert [folder for folder, count in folders.items() if count > 14 and folder.name != "__pycache__"] == []


def test_no_two_modules_have_one_name():
    assert repeated(path.name for path in FILES) == []


def test_no_two_types_have_one_name():
    definitions = re.compile(r"^(?:class )?([A-Z][a-z]\w*)(?: =|[:(])", re.MULTILINE)
    names = [name for path in FILES for name in set(definitions.findall(path.read_text(encoding="utf-8")))]
    # Each adapter calls its data module what its library does.
    assert repeated(names) == ["DataModule"]


def test_messages_name_no_flag_outside_the_command():
    """`wording.option` names a setting so that Python users read the argument."""
    flags = re.compile(r"(?<![\w-])--(?!tt)[a-z]+")  # Those with tt are CSS variables.
    named = []
    for path in FILES:
        tree = ast.parse(path.read_text(encoding="utf-8"))
        docstrings = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
        for node in ast.walk(tree):
            if isinstance(node, ast.JoinedStr | ast.Constant) and id(node) not in docstrings:
                text = ast.unparse(node)
                if "tokentint " in text:  # A whole command line, for the user to run.
                    docstrings |= set(map(id, ast.walk(node)))
                elif flags.search(text) and path.parent.name not in ("cli", "config", "report"):
                    named.append(f"{path.name}:{node.lineno}")
    assert named == []


def test_the_reference_page_is_current():
    assert make_reference.PAGE.read_text(encoding="utf-8") == make_reference.page(), "Run: make reference"


def test_the_reference_page_lists_every_error_code():
    used = {
        code
        for path in FILES
        for code in re.findall(r'(?:\bcode=|source_error\(\s*)"(\w+)"', path.read_text(encoding="utf-8"))
    }
    rows = re.findall(
        r"^\| (`\w+`[^|]*) \|", make_reference.page().partition(make_reference.ERRORS)[2], re.MULTILINE
    )
    listed, source = (
        set(re.findall(r"\w+", " ".join(rows))),
        "".join(path.read_text(encoding="utf-8") for path in FILES),
    )
    assert sorted(used - listed) == []
    assert [code for code in listed if f'{code.removeprefix("unknown_")}"' not in source] == []
