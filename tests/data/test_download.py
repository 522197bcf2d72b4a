import hashlib
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest

from hcl_bench.data.readers import download
from hcl_bench.data.readers.download import RemoteFile, fetch_directories, fetch_file
from hcl_bench.errors import UserError

CONTENT = bytes(range(256)) * 100
CHECKSUM = f"md5:{hashlib.md5(CONTENT).hexdigest()}"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        behavior = self.path.split("/")[1]
        if behavior == "timeout":
            self.server.finished.wait(10)
        if behavior in ("timeout", "disconnect"):
            return
        if behavior == "unavailable" and len(self.server.requests) == 1:
            return self.send_error(503)
        body = b"<html>Sign in</html>" if behavior == "html" else CONTENT
        self.send_response(403 if behavior == "forbidden" else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if behavior == "truncated" else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("pooch.core.time", SimpleNamespace(sleep=lambda seconds: None))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.finished = [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.finished.set()
        server.shutdown()


@pytest.mark.parametrize("behavior", ["forbidden", "html", "truncated", "timeout", "disconnect"])
def test_failed_download_leaves_no_file_and_reports_manual_steps(
    server, behavior, tmp_path, monkeypatch
):
    monkeypatch.setattr(download, "TIMEOUT_SECONDS", 0.3)
    with pytest.raises(UserError) as error_info:
        fetch_file(RemoteFile("set.gz", CHECKSUM, []), tmp_path, mirror=f"{server.url}/{behavior}/")
    assert f"{CHECKSUM} manually and save it as {tmp_path / 'set.gz'}" in str(error_info.value)
    assert "\n" not in str(error_info.value)
    assert server.requests == [f"/{behavior}/set.gz"] * 3
    assert not [path for path in tmp_path.iterdir() if path.suffix != ".lock"]


def test_fetch_file_tries_next_url_and_downloads_once_for_concurrent_callers(server, tmp_path):
    file = RemoteFile("set.gz", CHECKSUM, [f"{server.url}/html/x", f"{server.url}/good/x"])
    with ThreadPoolExecutor(4) as pool:
        contents = set(pool.map(lambda _: fetch_file(file, tmp_path, None).read_bytes(), range(4)))
    assert contents == {CONTENT}
    assert server.requests == ["/html/x"] * 3 + ["/good/x"]


def test_fetch_file_retries_after_503_and_applies_umask(server, tmp_path):
    previous_umask = os.umask(0o027)
    path = fetch_file(
        RemoteFile("set.gz", CHECKSUM, [f"{server.url}/unavailable/x"]), tmp_path, None
    )
    os.umask(previous_umask)
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (CONTENT, 0o640)


def test_fetch_directories_extracts_atomically():
    Path("packed/set").mkdir(parents=True)
    Path("packed/set/batch").write_bytes(CONTENT)
    archive = Path(shutil.make_archive("data/set", "gztar", "packed"))
    archive_bytes, file = archive.read_bytes(), RemoteFile(archive.name, CHECKSUM, [])
    archive.write_bytes(archive_bytes[: len(archive_bytes) // 2])
    with pytest.raises(UserError, match="cannot unpack"):
        fetch_directories(file, [Path("data/set")], None)
    assert not Path("data/set").exists()
    archive.write_bytes(archive_bytes)
    fetch_directories(file, [Path("data/set")], None)
    assert Path("data/set/batch").read_bytes() == CONTENT
