"""Checksummed, atomic downloads, made once under a file lock."""

import os
import shutil
import sys
import tarfile
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pooch
from filelock import FileLock

from hcl_bench.console import log_message
from hcl_bench.errors import UserError, summarize_error

TIMEOUT_SECONDS = 30  # for connecting and for each read
MAX_RETRIES = 2


@dataclass(frozen=True)
class RemoteFile:
    name: str
    checksum: str  # "md5:..." or "sha256:..."
    urls: Sequence[str]


def fetch_file(file: RemoteFile, directory: Path, mirror: str | None) -> Path:
    """Return the path of `file` in `directory`, downloading it unless it already exists."""
    path = directory / file.name
    if not path.exists():
        with _create_lock(path):
            if not path.exists():
                _download_file(file, directory, mirror)
    return path


def fetch_directories(file: RemoteFile, directories: Sequence[Path], mirror: str | None) -> None:
    """Extract the missing sibling `directories` from the archive `file`, each atomically."""
    if all(directory.is_dir() for directory in directories):
        return
    root = directories[0].parent
    archive = fetch_file(file, root, mirror)
    with (
        _create_lock(archive),
        tempfile.TemporaryDirectory(dir=root, prefix=".unpacking-") as temp_directory,
    ):
        missing = [directory for directory in directories if not directory.is_dir()]
        try:
            if missing:
                shutil.unpack_archive(archive, temp_directory, filter="data")
            for directory in missing:
                Path(temp_directory, directory.name).rename(directory)
        except (OSError, EOFError, tarfile.TarError) as error:
            raise UserError(
                f"cannot unpack {archive} ({summarize_error(error)}). Its checksum should be "
                f"{file.checksum}: if it differs, delete the file to download it again"
            ) from error


def _create_lock(path: Path) -> FileLock:
    path.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(path.with_name(f".{path.name}.lock"))


def _download_file(file: RemoteFile, directory: Path, mirror: str | None) -> None:
    pooch.get_logger().setLevel("WARNING")
    failures = []
    for url in [f"{mirror.rstrip('/')}/{file.name}"] if mirror else file.urls:
        log_message(f"Downloading {url}")
        downloader = pooch.HTTPDownloader(progressbar=sys.stderr.isatty(), timeout=TIMEOUT_SECONDS)
        try:
            pooch_options = {"registry": {file.name: file.checksum}, "urls": {file.name: url}}
            pooch.create(directory, "", **pooch_options, retry_if_failed=MAX_RETRIES).fetch(
                file.name, downloader=downloader
            )
            # pooch keeps the temporary file's mode, which other users of data_dir cannot read.
            os.umask(umask := os.umask(0o022))
            (directory / file.name).chmod(0o666 & ~umask)
            return
        except OSError as error:  # the base class of all requests exceptions
            failures.append(f"{url}: {summarize_error(error)[:120]}")
        except ValueError:
            failures.append(f"{url}: wrong checksum")
    raise UserError(
        f"cannot download {file.name} ({'; '.join(failures)}). Download the file with "
        f"{file.checksum} manually and save it as {directory / file.name}, or set dataset.mirror"
    )
