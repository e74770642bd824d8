import json
import os

import boto3
import fsspec
import pytest
from moto.server import ThreadedMotoServer

from tests.records.reading import read, texts
from tokentint.errors import DataError


@pytest.fixture
def put(monkeypatch, tmp_path, no_waiting):
    """Puts a one-record file in a bucket of an S3 server on loopback."""
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    settings = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "AWS_ACCESS_KEY_ID": "made-up",
        "AWS_SECRET_ACCESS_KEY": "made-up",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "TOKENTINT_CACHE": str(tmp_path),
        "no_proxy": "127.0.0.1",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    fsspec.get_filesystem_class("s3").clear_instance_cache()
    client = boto3.Session().client("s3")
    client.create_bucket(Bucket="sources")
    yield lambda key, text, **more: client.put_object(
        Bucket="sources", Key=key, Body=json.dumps({"text": text}), **more
    )
    fsspec.get_filesystem_class("s3").clear_instance_cache()
    server.stop()


def test_s3_files_folders_and_globs(put):
    for key in ("set/train-1.jsonl", "set/train-2.jsonl", "set/test.jsonl"):
        put(key, key)
    assert (
        texts("s3://sources/set/test.jsonl") == texts("s3://sources/set/", split="test") == ["set/test.jsonl"]
    )
    assert (
        texts("s3://sources/set")
        == texts("s3://sources/set/train-*")
        == ["set/train-1.jsonl", "set/train-2.jsonl"]
    )
    with pytest.raises(DataError, match="does not exist"):
        read("s3://sources/gone.jsonl")


def test_an_s3_file_is_fetched_again_only_when_it_changes(put):
    fetched = []
    for text, write in [("moss", True), ("moss", False), ("fern", True)]:
        if write:
            put("a.jsonl", text)
        assert texts("s3://sources/a.jsonl", progress=lambda *told: fetched.append(told)) == [text]
    assert fetched == [("a.jsonl", 16, 16)] * 2


def test_a_public_file_needs_no_credentials(put, monkeypatch, tmp_path):
    put("open.jsonl", "moss", ACL="public-read")
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        if name not in ("AWS_ENDPOINT_URL", "AWS_DEFAULT_REGION", "AWS_EC2_METADATA_DISABLED"):
            monkeypatch.delenv(name)
    for name in ("AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / "none"))
    assert texts("s3://sources/open.jsonl") == ["moss"]


def test_another_file_system_and_no_metadata_look_up_by_default(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "")
    monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")
    fsspec.filesystem("memory").pipe("/sources/sub/a.csv", b"text\nmoss\n")
    assert texts("memory://sources") == ["moss"]
    assert os.environ["AWS_EC2_METADATA_DISABLED"] == "true"


def test_an_unknown_protocol():
    with pytest.raises(DataError, match="nowhere"):
        read("nowhere://a.csv")
