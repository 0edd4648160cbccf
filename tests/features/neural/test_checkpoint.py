"""Fetching a model from a mock of the Hub."""

from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest

from cbir.errors import CbirError
from cbir.features.neural.checkpoint import Checkpoint, resolve_checkpoint, resolve_tokenizer

constants = pytest.importorskip("huggingface_hub.constants")


class MissingModelHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.request_count += 1
        self.send_error(404)


def test_request_is_sent_with_a_timeout_of_years(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), MissingModelHandler) as server:
        server.request_count = 0
        Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/{{repo_id}}/{{revision}}/{{filename}}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10**9)
        with pytest.raises(CbirError, match="cannot use the model"):
            resolve_checkpoint("example/missing")
        server.shutdown()
    assert server.request_count


def test_unreachable_tokenizer_is_not_taken_as_absent(tmp_path, monkeypatch):
    revision = "0" * 40
    (tmp_path / "models--example--cached/snapshots" / revision).mkdir(parents=True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(CbirError, match="cannot download the tokenizer"):
        resolve_tokenizer(Checkpoint("example/cached", revision, ""))
