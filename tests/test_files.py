"""A file that a user asks for is written whole or not at all, and the package deletes only what it wrote."""

import contextlib
import os
import resource

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import workbench as wb
from tests.common import trained
from workbench import views
from workbench.cli.lab import copy_notebooks
from workbench.files import write_file
from workbench.runs.folder import RunFolder


@contextlib.contextmanager
def full_disk(room=100):
    """No file can grow past `room` bytes."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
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


def test_a_view_and_a_study_keep_the_old_file_on_a_full_disk(tmp_path):
    exp = trained(folder=tmp_path / "run", prefill=60)
    view, study = views.curves(exp, "loss"), wb.compare(exp.folder, warn=False)
    for write, endings in (view.export, ["png", "gif", "mp4"]), (study.save, ["csv", "png", "pdf", "svg"]):
        for ending in endings:
            old = write_file(tmp_path / f"old.{ending}", b"old")
            with full_disk(20), pytest.raises(OSError, match="Nothing was written"):
                write(old)
            assert old.read_bytes() == b"old"


@pytest.mark.parametrize("room", [100, 600_000])  # for no notebook, and for no model
def test_notebooks_that_a_full_disk_cut_short_are_whole_the_next_time(tmp_path, room):
    def files(folder):
        copy_notebooks(folder)
        return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.*")}

    with full_disk(room), pytest.raises(OSError):
        copy_notebooks(tmp_path / "cut")
    assert files(tmp_path / "cut") == files(tmp_path / "whole")


def test_a_users_files_in_a_run_outlast_its_saves_and_its_deletion(tmp_path):
    exp = trained(folder=tmp_path, tensorboard=True)
    names = ["metrics-20240313.json", "metrics-2024-03.json", "state-1.safetensors", "labels.json"]
    mine = {write_file(tmp_path / name, b"[]") for name in [*names, "tensorboard/events.out.tfevents.1.mine.1.0"]}
    exp.train(updates=1, progress=False)
    assert len(list((tmp_path / "tensorboard").iterdir())) == 2
    RunFolder(tmp_path).delete()
    assert {path for path in tmp_path.rglob("*") if path.is_file()} == mine


def test_updates_without_steps_give_a_curve_and_keep_it(tmp_path):
    exp = trained(folder=tmp_path, tensorboard=True, log_every=2, updates=2, prefill=60)
    for collect in False, True:
        exp.train(updates=6, collect=collect, progress=False)
        events, updates = EventAccumulator(str(tmp_path / "tensorboard")).Reload(), list(range(2, exp.updates + 1, 2))
        assert [event.step for event in events.Scalars("loss")] == updates
        assert [event.step for event in events.Scalars("score")] == exp.metrics.dropna(subset="score").step.tolist()
        assert views.curves(exp, "loss").charts[0].x.tolist() == updates
