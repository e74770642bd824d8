import json
import subprocess
import sys

import pytest

from tests.records.reading import texts
from tests.records.server import serving
from tokentint.errors import DataError
from tokentint.records import flan_subsets, open_source

WORDS = [f"row {n}" for n in range(100, 200)]
BODY = "".join(json.dumps({"text": word}) + "\n" for word in WORDS).encode()


@pytest.fixture
def url(server):
    server.files["/a.jsonl"] = BODY
    return f"{server.url}/a.jsonl"


def test_a_url_is_downloaded_once_with_progress(server, url):
    seen = []
    assert texts(url, progress=lambda *told: seen.append(told)) == texts(url) == WORDS
    assert len(server.requests) == 1
    assert seen[-1] == ("a.jsonl", len(BODY), len(BODY))


@pytest.mark.parametrize("faults", [[503, 429], ["cut"], ["cut", 500], ["unsized cut", "unsized", "unsized"]])
def test_passing_faults_are_retried(server, url, faults):
    server.faults += faults
    assert texts(url) == WORDS
    assert not server.faults


def test_a_retry_goes_on_where_the_last_try_broke_off(server, url):
    server.faults += ["cut"]
    assert texts(url) == WORDS
    assert server.requests[1][2]["Range"] == f"bytes={len(BODY) // 2}-"


def test_two_versions_of_a_file_are_never_joined(server, url):
    server.faults += ["cut"]
    replace = lambda *_: server.files.update({"/a.jsonl": BODY.replace(b"row", b"new")})  # noqa: E731
    assert texts(url, progress=replace) == [word.replace("row", "new") for word in WORDS]


def test_a_broken_download_never_passes_for_a_whole_one(server, url, tmp_path):
    server.faults += ["cut"] * 4
    with pytest.raises(DataError, match="could not be downloaded in 4 tries"):
        texts(url)
    assert not list(tmp_path.rglob("a.jsonl"))
    assert texts(url) == WORDS
    next(tmp_path.rglob("a.jsonl")).write_bytes(BODY[:20])
    assert texts(url) == WORDS


def test_a_missing_file_is_not_retried_and_its_secret_not_shown(server):
    with pytest.raises(DataError, match=r"/gone\.csv: the server answered 404"):
        open_source(f"{server.url}/gone.csv?key=secret")
    assert len(server.requests) == 1


def test_processes_that_ask_at_once_share_one_download(server, url):
    server.faults += ["slow"]
    script = f"from tokentint.records import open_source; print(open_source({url!r}).count())"
    runs = [subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) for _ in range(3)]
    assert [run.communicate()[0] for run in runs] == [b"100\n"] * 3
    assert len(server.requests) == 1


def test_the_hubs_token_goes_to_the_hub_alone(server):
    with serving() as other:
        other.files["/b.jsonl"] = BODY
        server.files["/a.jsonl"] = (302, {"Location": f"{other.url}/b.jsonl"})
        assert texts(f"{server.url}/a.jsonl") == texts(f"{other.url}/b.jsonl") == WORDS
    assert server.requests[0][2]["Authorization"] == "Bearer made-up"
    assert [headers["Authorization"] for _, _, headers in other.requests] == [None, None]


def test_flan_subsets_and_splits(server, tmp_path):
    for base in ("one", "two"):
        for split in ("train", "test"):
            for name in flan_subsets():
                body = json.dumps({"text": f"{base} {name.removesuffix('_10templates')} {split}"})
                server.files[f"/{base}/{split}/{name}_{split}.jsonl"] = body.encode()
    options = {"url": f"{server.url}/one", "download_dir": tmp_path / "flan"}
    assert texts("flan:snli,rte_10templates", **options) == ["one snli train", "one rte train"]
    assert len(set(texts("flan:", **options))) == len(server.requests) == 66
    assert (tmp_path / "flan" / "snli_10templates_train.jsonl").is_file()
    assert texts("flan:rte", split="validation", **options) == ["one rte test"]
    assert texts("flan:rte", **options | {"url": f"{server.url}/two"}) == ["two rte train"]
    with pytest.raises(DataError, match='no split "other"'):
        texts("flan:rte", split="other", **options)


def test_flan_from_a_local_copy(write, tmp_path):
    write("train/rte_10templates_train.jsonl", BODY)
    assert texts("flan:rte", url=str(tmp_path)) == WORDS


@pytest.mark.parametrize(("name", "near"), [("snil", "snli"), ("squad", "squad_v1, squad_v2")])
def test_an_unknown_subset_gets_the_nearest(name, near):
    with pytest.raises(DataError, match=f"The nearest are: {near}"):
        flan_subsets(name)
