"""A file that a user asks for is written whole or not at all."""

import contextlib
import os
import resource

import pytest

from workbench.files import write_file


@contextlib.contextmanager
def full_disk():
    """No file can grow past 100 bytes."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_full_disk_leaves_the_old_file_and_nothing_else(tmp_path):
    old = write_file(tmp_path / "old.csv", b"old")
    for path in (old, tmp_path / "new.csv"):
        with full_disk(), pytest.raises(OSError, match=f"Nothing was written to.*{path.name}"):
            write_file(path, bytes(1000))
    assert list(tmp_path.iterdir()) == [old] and old.read_bytes() == b"old"


def test_home_missing_parents_and_the_longest_name(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    path = write_file(f"~/a/b/{'x' * 255}", b"new")
    assert path.parent == tmp_path / "a/b" and path.read_bytes() == b"new"
    (plain := tmp_path / "plain").touch()
    assert path.stat().st_mode == plain.stat().st_mode


def test_a_link_stays_a_link_and_a_private_file_stays_private(tmp_path):
    (target := tmp_path / "target").touch(0o600)
    (link := tmp_path / "link").symlink_to(target)
    assert write_file(link, b"new") == link
    assert link.is_symlink() and target.read_bytes() == b"new" and target.stat().st_mode & 0o777 == 0o600


def test_a_pipe_or_a_folder_is_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        assert write_file(pipe, b"new").is_fifo() and reader.read() == b"new"
    with pytest.raises(IsADirectoryError):
        write_file(tmp_path, b"new")


@pytest.mark.skipif(os.getuid() == 0, reason="root may write any file")
def test_a_read_only_file_is_refused(tmp_path):
    (path := tmp_path / "kept").touch(0o400)
    with pytest.raises(PermissionError):
        write_file(path, b"new")
    assert path.read_bytes() == b""
