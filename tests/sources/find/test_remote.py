import json
import os
import threading

import boto3
import fsspec
import pytest
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

import tokentint as tt
from tests.sources.find.server import serving
from tests.sources.reading import read, texts
from tokentint.errors import DataError, StoreError
from tokentint.sources import open_source


@pytest.fixture(autouse=True)
def metadata(monkeypatch):
    """Stands for the instance-metadata service, so that no test can reach the real one."""
    with serving() as server:
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", server.url)
        for kind in ("RELATIVE", "FULL"):
            monkeypatch.delenv(f"AWS_CONTAINER_CREDENTIALS_{kind}_URI", raising=False)
        yield server


@pytest.fixture
def rights():
    return {"list": True}


@pytest.fixture
def client(monkeypatch, tmp_path, no_waiting, metadata, rights):
    """A client of an S3 server on loopback, which has the bucket `sources`."""
    moto = DomainDispatcherApplication(create_backend_app)

    def application(request, respond):
        if not rights["list"] and "/" not in request["PATH_INFO"].strip("/"):
            respond("403 Forbidden", [("Content-Type", "application/xml")])
            return [b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"]
        return moto(request, respond)

    server = make_server("127.0.0.1", 0, application, threaded=True)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    settings = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}",
        "AWS_ACCESS_KEY_ID": "made-up",
        "AWS_SECRET_ACCESS_KEY": "made-up",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "none"),
        "AWS_CONFIG_FILE": str(tmp_path / "config"),
        "BOTO_CONFIG": str(tmp_path / "none"),
        "TOKENTINT_CACHE": str(tmp_path),
        "no_proxy": "127.0.0.1",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    fsspec.get_filesystem_class("s3").clear_instance_cache()
    client = boto3.Session().client("s3")
    client.create_bucket(Bucket="sources")
    monkeypatch.delenv("AWS_EC2_METADATA_DISABLED", raising=False)
    yield client
    fsspec.get_filesystem_class("s3").clear_instance_cache()
    server.shutdown()
    server.server_close()


@pytest.fixture
def put(client):
    """Puts a one-record file in the bucket."""
    return lambda key, text, **more: client.put_object(
        Bucket="sources", Key=key, Body=json.dumps({"text": text}), **more
    )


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


@pytest.fixture
def without_keys(put, monkeypatch):
    put("open.jsonl", "moss", ACL="public-read")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_PROFILE", "AWS_WEB_IDENTITY_TOKEN_FILE"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize("prefix", ["s3://", "s3a://", "simplecache::s3://"])
def test_a_public_file_needs_no_keys_and_no_metadata(without_keys, metadata, monkeypatch, prefix):
    monkeypatch.setenv("AWS_DEFAULTS_MODE", "auto")
    before = dict(os.environ)
    assert texts(f"{prefix}sources/open.jsonl") == ["moss"]
    assert dict(os.environ) == before
    assert metadata.requests == []


def test_the_callers_own_client_still_asks_for_metadata(without_keys, metadata):
    assert texts("s3://sources/open.jsonl") == ["moss"]
    assert boto3.Session().get_credentials() is None
    assert metadata.requests


def test_the_metadata_look_up_can_be_turned_on(without_keys, metadata, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "false")
    assert texts("s3://sources/open.jsonl") == ["moss"]
    assert metadata.requests


def test_a_profile_that_assumes_a_role_asks_for_no_metadata(without_keys, metadata, write):
    role = "arn:aws:iam::123456789012:role/reader"
    write("config", f"[default]\nrole_arn = {role}\ncredential_source = Ec2InstanceMetadata\n")
    with pytest.raises(DataError, match="set AWS_EC2_METADATA_DISABLED=false"):
        read("s3://sources/open.jsonl")
    assert metadata.requests == []


def test_one_object_needs_no_right_to_list(put, rights):
    put("private/a.jsonl", "moss")
    rights["list"] = False
    assert texts("s3://sources/private/a.jsonl") == ["moss"]
    with pytest.raises(DataError, match="Access Denied"):
        read("s3://sources/private")


def test_folder_markers_are_not_files(client, put):
    for key in ("marked", "marked/", "marked/old/", "marked/all.jsonl/", "marked/all.jsonl_$folder$"):
        client.put_object(Bucket="sources", Key=key, Body=b"")
    put("marked/all.jsonl/part-0.jsonl", "moss")
    for url in ("s3://sources/marked", "s3://sources/marked/", "s3://sources/marked/**"):
        with open_source(url) as source:
            assert (source.names, source.warnings) == (["s3://sources/marked/all.jsonl/part-0.jsonl"], [])


def test_a_store_goes_into_a_folder_that_has_only_markers(client, put, gpt2):
    for key in ("fresh/", "fresh/empty/"):
        client.put_object(Bucket="sources", Key=key, Body=b"")
    tt.prepare([{"text": "moss"}], gpt2, out="s3://sources/fresh")
    assert len(tt.open("s3://sources/fresh")) == 1
    put("taken/deep/a.jsonl", "moss")
    put("taken.jsonl", "moss")
    for url in ("s3://sources/taken", "s3://sources/taken.jsonl"):
        with pytest.raises(StoreError, match="left as it is"):
            tt.prepare([{"text": "moss"}], gpt2, out=url)


@pytest.mark.parametrize("url", ["s3://suorces/store", "s3://suorces"])
def test_a_typo_creates_no_bucket(client, gpt2, url):
    with pytest.raises(StoreError, match='no bucket "suorces"'):
        tt.prepare([{"text": "moss"}], gpt2, out=url)
    assert "suorces" not in [bucket["Name"] for bucket in client.list_buckets()["Buckets"]]


def test_a_limit_copies_only_the_first_files(put):
    for number in range(3):
        put(f"many/{number}.jsonl", str(number))
    assert texts("s3://sources/many", limit=2) == ["0", "1"]


def test_another_file_system_leaves_the_environment_alone(monkeypatch):
    monkeypatch.delenv("AWS_EC2_METADATA_DISABLED", raising=False)
    fsspec.filesystem("memory").pipe("/sources/sub/a.csv", b"text\nmoss\n")
    assert texts("memory://sources") == ["moss"]
    assert "AWS_EC2_METADATA_DISABLED" not in os.environ


def test_an_unknown_protocol():
    with pytest.raises(DataError, match="nowhere"):
        read("nowhere://a.csv")
