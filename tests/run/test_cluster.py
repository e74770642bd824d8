"""Ray and S3, with every server on loopback and started here."""

import ipaddress
import subprocess
import sys
import threading
import time

import psutil
import pytest

import tokentint as tt
from tests.support import made_up_rows, run_command, shard_bytes, write_jsonl
from tokentint.errors import DataError, StoreError
from tokentint.run.local_ray import private_ray
from tokentint.store.opening import verify_store


@pytest.fixture(scope="module", autouse=True)
def environment():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOKENTINT_CHUNK_BYTES", "30000")
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        patch.delenv("RAY_ADDRESS", raising=False)
        yield patch


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("source") / "train.jsonl", made_up_rows(10_000))


@pytest.fixture(scope="module")
def clean(source, gpt2, tmp_path_factory):
    return shard_bytes(tt.prepare(source, gpt2, out=tmp_path_factory.mktemp("clean"), workers=1).path)


@pytest.fixture(scope="module")
def s3(environment):
    from moto.server import ThreadedMotoServer
    from s3fs import S3FileSystem

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    environment.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.get_host_and_port()[1]}")
    environment.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        environment.setenv(name, "made-up")
    S3FileSystem.clear_instance_cache()
    files = S3FileSystem(skip_instance_cache=True, use_listings_cache=False)
    files.mkdir("tuning")
    yield files
    server.stop()
    S3FileSystem.clear_instance_cache()


def descendants():
    processes = []
    for process in psutil.Process().children(recursive=True):
        try:
            processes.append((process, " ".join(process.cmdline()), process.net_connections("tcp")))
        except psutil.Error:
            continue
    return processes


def is_loopback(address):
    parsed = ipaddress.ip_address(address.ip)
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback


def test_a_local_ray_stays_on_loopback(source, gpt2_folder, clean, tmp_path):
    flags = ["--tokenizer", gpt2_folder, "--out", tmp_path, "--executor", "ray"]
    process = subprocess.Popen([sys.executable, "-m", "tokentint", "prepare", source, *flags])
    commands, addresses = set(), set()
    while process.poll() is None:
        for _, line, connections in descendants():
            commands.add(line)
            addresses |= {
                end for connection in connections for end in (connection.laddr, connection.raddr) if end
            }
        time.sleep(0.3)
    assert process.returncode == 0
    assert shard_bytes(tmp_path) == clean
    assert any("raylet" in line for line in commands)
    assert not any("dashboard/dashboard.py" in line for line in commands)  # It asks for cloud metadata.
    assert addresses
    assert [address for address in addresses if not is_loopback(address)] == []


class TestTwoNodes:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def nodes(cls):
        from ray.cluster_utils import Cluster

        node = {"num_cpus": 1, "resources": {"TPU": 0}, "object_store_memory": 100 * 2**20}
        with private_ray(), pytest.MonkeyPatch.context() as patch:
            cluster = Cluster()
            cluster.add_node(node_ip_address="127.0.0.1", include_dashboard=False, **node)
            cluster.add_node(node_ip_address="127.0.0.1", **node)
            patch.setenv("RAY_ADDRESS", cluster.address)
            yield
            cluster.shutdown()

    def test_a_worker_killed_midway(self, source, gpt2, clean, tmp_path):
        killed, done = [], threading.Event()

        def kill_a_busy_worker():
            while not killed and not done.wait(0.002):
                if any(tmp_path.glob("builds/*/*.shard")):
                    busy = [p for p in psutil.Process().children(True) if "_make_shard" in title(p)]
                    killed.extend(busy[:1])
                    for process in killed:
                        process.kill()

        def title(process):
            try:
                return " ".join(process.cmdline())
            except psutil.Error:
                return ""

        killer = threading.Thread(target=kill_a_busy_worker)
        killer.start()
        try:
            tt.prepare(source, gpt2, out=tmp_path, executor="ray")
        finally:
            done.set()
            killer.join()
        assert killed
        assert shard_bytes(tmp_path) == clean

    def test_from_s3_to_s3(self, s3, source, gpt2, clean):
        s3.put_file(str(source), "tuning/train.jsonl")
        tt.prepare("s3://tuning/train.jsonl", gpt2, out="s3://tuning/by-ray", executor="ray")
        assert [s3.cat_file(path) for path in sorted(s3.glob("tuning/by-ray/builds/*/*.shard"))] == clean

    def test_a_bad_row_is_named(self, gpt2, tmp_path):
        path = write_jsonl(tmp_path / "bad.jsonl", [{"text": "fine"}, {"text": None}])
        with pytest.raises(DataError, match=r"bad.jsonl, line 2"):
            tt.prepare(path, gpt2, executor="ray")


def test_a_store_on_s3(s3, gpt2, tmp_path, monkeypatch):
    url, rows = "s3://tuning/stores/small", made_up_rows(300)
    made = tt.prepare(rows, gpt2, out=url)
    assert (made.summary["path"], made.summary["reused"]) == (url, False)

    monkeypatch.setenv("TOKENTINT_CACHE", str(tmp_path))  # As on another machine.
    opened = tt.open(url)
    assert opened.path.is_relative_to(tmp_path)
    assert [example.text for example in opened] == [example.text for example in made]
    assert tt.prepare(rows, gpt2, out=url).summary["reused"]

    tt.prepare(rows[:7], gpt2, out=url)
    assert (len(tt.open(url)), len(s3.ls("tuning/stores/small/builds"))) == (7, 1)
    assert opened[299].text == made[299].text

    (shard,) = s3.glob("tuning/stores/small/builds/*/*.shard")
    s3.pipe_file(shard, bytes(s3.size(shard)))
    done = run_command("verify", url)
    assert done.returncode == 1
    assert "000000.shard" in done.stderr
    tt.prepare(rows[:7], gpt2, out=url)
    assert verify_store(url).totals.examples == 7


def test_other_files_on_s3_are_left_alone(s3, gpt2):
    s3.pipe_file("tuning/mine/notes.txt", b"keep")
    with pytest.raises(StoreError, match="left as it is"):
        tt.prepare([{"text": "a"}], gpt2, out="s3://tuning/mine")
    with pytest.raises(StoreError, match="no finished tokentint store"):
        tt.open("s3://tuning/mine")
    assert s3.find("tuning/mine") == ["tuning/mine/notes.txt"]
