import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from data_modules.images.mnist import IDX_FILES, MNIST
from lit_rotinv.errors import InputError
from lit_rotinv.io.download import download_file


@pytest.fixture
def server_url(tmp_path, monkeypatch):
    """The URL of a loopback server of `tmp_path`."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def test_download_verifies_the_checksum(tmp_path, server_url):
    (tmp_path / "source").write_bytes(b"abc")
    target = tmp_path / "data" / "file"
    with pytest.raises(InputError, match="does not match the known hash"):
        download_file(f"{server_url}source", target, "0" * 32)
    assert not list(target.parent.iterdir())
    download_file(f"{server_url}source", target, "900150983cd24fb0d6963f7d28e17f72")
    assert target.read_bytes() == b"abc"


def test_failed_download_names_the_file(tmp_path, server_url, monkeypatch):
    monkeypatch.setattr(MNIST, "url", server_url)
    with pytest.raises(InputError, match=f"{IDX_FILES[0]}.gz: missing, and downloading"):
        MNIST(tmp_path / "data").load()
