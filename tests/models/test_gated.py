"""A gated model, on a mock of the hub that turns every request away."""

import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from support.jobs import as_flags, job_options, run_command


class Gate(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Gate) as server:
        server.asked = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.slow
def test_without_a_token_a_cached_model_trains_and_another_is_named_as_gated(hub, tiny, tmp_path):
    repository, commit = tmp_path / "hub/models--maker--cached", "a" * 40
    shutil.copytree(tiny(), repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    environment = {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(tmp_path),
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_HUB_OFFLINE": "0",
        "HF_TOKEN": "",
    }
    options = job_options("sft", "maker/cached", tmp_path, steps=1, lora_rank=2)
    flags = as_flags(options)
    done = run_command("train", "sft", *flags, **environment)
    assert done.returncode == 0, done.stderr
    assert any("adapter_config.json" in path for path in hub.asked)
    refused = run_command("plan", "sft", "--model", "maker/absent", **environment)
    assert "gated repo" in refused.stderr
