import json

import pytest

from tests.records.reading import read, texts
from tests.records.server import COMMIT
from tokentint.errors import DataError

FILES = [f"{config}/{split}-00000-of-00001.jsonl" for config in ("1.0", "2.0") for split in ("train", "test")]
CONFIGS = [
    {
        "config_name": config,
        "data_files": [{"split": split, "path": f"{config}/{split}-*"} for split in ("train", "test")],
    }
    for config in ("1.0", "2.0")
]


def publish(server, repo, files, card=None, revision=None, commit=COMMIT):
    siblings = [{"rfilename": name} for name in [".gitattributes", "README.md", *files]]
    info = {"id": repo, "sha": commit, "siblings": siblings, "cardData": card}
    server.files[f"/api/datasets/{repo}" + (f"/revision/{revision}" if revision else "")] = json.dumps(
        info
    ).encode()
    for name in files:
        server.files[f"/datasets/{repo}/resolve/{commit}/{name}"] = json.dumps({"text": name}).encode()


def test_only_the_chosen_configuration_and_split_are_downloaded_and_once(server):
    publish(server, "someone/news", FILES, {"configs": CONFIGS})
    seen = []
    assert (
        texts("someone/news", config="2.0", split="test", progress=lambda *told: seen.append(told))
        == FILES[3:]
    )
    assert texts("hf:someone/news", config="2.0", split="test") == FILES[3:]
    assert sum(method == "GET" and "/resolve/" in path for method, path, _ in server.requests) == 1
    assert seen[-1][1] == seen[-1][2] > 0
    assert server.requests[0][2]["Authorization"] == "Bearer made-up"
    assert 'took the split "train"' in read("someone/news", config="1.0").warnings
    with pytest.raises(DataError, match=r'--config with one of "1\.0", "2\.0"'):
        read("someone/news")


def test_a_revision(server, tmp_path):
    publish(server, "someone/plain", ["old.json"], revision="v1")
    assert texts("someone/plain", revision="v1", download_dir=tmp_path / "mine") == ["old.json"]
    assert list((tmp_path / "mine").rglob("old.json"))


def test_an_earlier_download_serves_when_the_hub_is_down_or_offline(server, monkeypatch):
    publish(server, "someone/plain", ["data.json"])
    server.faults += [503]
    assert texts("someone/plain") == ["data.json"]
    server.faults += [503]
    assert "cannot be reached" in read("someone/plain").warnings
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    server.requests.clear()
    assert texts("someone/plain") == ["data.json"]
    with pytest.raises(DataError, match="HF_HUB_OFFLINE"):
        read("someone/other")
    assert not server.requests


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (403, "GatedRepo", "is gated"),
        (404, "RepoNotFound", "neither a local"),
        (404, "RevisionNotFound", "--revision"),
    ],
)
def test_the_hubs_refusals_are_explained(server, status, code, message):
    server.files["/api/datasets/someone/shut"] = (status, {"X-Error-Code": code})
    with pytest.raises(DataError, match=message):
        read("someone/shut")


def test_a_script_is_never_run(server):
    publish(server, "someone/old", ["old.py"])
    with pytest.raises(DataError, match="refs/convert/parquet"):
        read("someone/old")
