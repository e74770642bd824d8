"""The hub's conventions, against a small hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

CODE = """
import sys
from tokentint.errors import TokenizerError
from tokentint.tokenize import load_tokenizer
try:
    print(load_tokenizer(sys.argv[1]).vocab_size, "huggingface_hub.hf_api" in sys.modules)
except TokenizerError as error:
    print(error)
"""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.seen.append((self.path, self.headers.get("Authorization")))
        vocab = {f"w{n}": n for n in range(hub.words)}
        body = json.dumps({"model": {"type": "WordLevel", "vocab": vocab, "unk_token": "w0"}}).encode()
        commit = str(hub.words) * 40
        status, headers = 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()}
        if "absent" in self.path:
            status, headers = 404, {"X-Error-Code": "RepoNotFound"}
        elif self.path.startswith("/api/"):
            files = [{"rfilename": name} for name in ("tokenizer.json", "model.safetensors", "vocab.json")]
            body = json.dumps({"id": "a/b", "sha": commit, "siblings": files}).encode()
        elif "gated" in self.path:
            status, headers = 403, {"X-Error-Code": "GatedRepo"}
        self.send_response(status)
        for key, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.seen, server.words = [], 2
    threading.Thread(target=server.serve_forever, daemon=True).start()

    def load(name, **variables):
        server.seen.clear()
        env = {key: value for key, value in os.environ.items() if not key.startswith(("HF_", "HUGGING"))}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        env |= {"HF_HUB_DISABLE_TELEMETRY": "1", "no_proxy": "127.0.0.1", **variables}
        run = subprocess.run([sys.executable, "-c", CODE, name], env=env, capture_output=True, text=True)
        assert run.returncode == 0, run.stderr
        return run.stdout.strip()

    server.load = load
    yield server
    server.shutdown()
    server.server_close()


def test_the_cache_is_used_and_a_new_revision_is_noticed(hub):
    assert hub.load("a/b") == "2 True"
    assert {path.rpartition("/")[2] for path, _ in hub.seen if "/resolve/" in path} == {"tokenizer.json"}
    assert hub.load("a/b", HF_TOKEN="made-up") == "2 False"
    assert hub.seen == [("/api/models/a/b/revision/main", "Bearer made-up")]
    hub.words = 3
    assert (hub.load("a/b", HF_HUB_OFFLINE="1"), hub.seen) == ("2 False", [])
    assert hub.load("a/b") == "3 True"
    hub.shutdown()
    hub.server_close()
    assert hub.load("a/b") == "3 False"


def test_refusals_name_the_way_out(hub):
    assert "is gated" in hub.load("a/gated")
    assert "no such model" in hub.load("a/absent")
    assert "HF_HUB_OFFLINE" in hub.load("a/b", HF_HUB_OFFLINE="1")
