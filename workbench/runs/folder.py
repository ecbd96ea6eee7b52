"""A run's files. `run.json` lists the current ones, and replacing it is what commits a save (docs/runs.md)."""

import contextlib
import json
import os
import re
import warnings
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock

from workbench.files import write_file
from workbench.runs import migrations, tensorboard

FORMAT = 4
INDEX, DRAFT, LOCK, LABELS = "run.json", "run.json.new", "run.lock", "labels.json"
_SECTIONS = {"number", "env", "settings", "parts", "spaces", "changes", "counters", "collector", "replay", "files"}
_WITHOUT = {  # how to open a run without a file of this kind
    "steps": " Or open the rest with load(folder, replay=False).",
    "latents": " Or open the rest with load(folder, replay=False).",
    "metrics": " Or open the rest with load(folder, salvage=True), or only the model with load(folder, replay=False).",
}
_DATA_FILE = re.compile(r"metrics-(\d{6,})\.json|(state|steps|latents|kept|validation)-\d{6,}(-\d+)?\.safetensors")


class RunFolder:
    """`index` is the content of run.json as this object last read or wrote it; empty if there was none."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().resolve()
        self._lock = filelock.FileLock(self.path / LOCK, blocking=False)
        self._stamps: dict[str, tuple[int, ...]] = {}  # of the files, when they were last known to be whole
        self.index = self._read_index()

    def has_moved_on(self) -> bool:
        return self._read_index() != self.index

    def read_whole(self, reader: Callable[[], None]) -> None:
        """Call `reader`, and again from the newer save if a writer has meanwhile removed a file that it needs."""
        while True:
            try:
                return reader()
            except FileNotFoundError as error:
                if not self.has_moved_on():
                    raise FileNotFoundError(f"{error.filename} is missing. {_remedy(error.filename)}") from None
                self.index = self._read_index()

    def metrics(self) -> list[dict[str, Any]]:
        """The rows of the latest save, which `index` then describes. This takes no lock and builds no model."""
        rows: list[dict[str, Any]] = []
        if self.index:
            self.read_whole(lambda: rows.extend(self.read_rows()))
        return rows

    def read_rows(self, salvage: bool = False) -> list[dict[str, Any]]:
        """Call inside `read_whole`. With `salvage`, a damaged or missing file is left out."""
        rows = []
        for name in [name for name in self.index["files"] if name.startswith("metrics-")]:
            if salvage and not self.is_whole(name) and not self.has_moved_on():
                warnings.warn(f"The rows of {self.path / name} are left out: it is damaged or missing.", stacklevel=2)
            else:
                rows += json.loads(self.read(name))
        return rows

    def labels(self) -> dict[str, str]:
        """What a sweep calls the run's environment and own parts, since the index cannot name a function."""
        try:
            return {name: str(text) for name, text in json.loads((self.path / LABELS).read_bytes()).items()}
        except FileNotFoundError:
            return {}
        except (ValueError, AttributeError) as error:
            raise ValueError(f"{self.path / LABELS} is damaged ({error}). Delete it, and sweep again.") from None

    def label(self, labels: dict[str, str]) -> None:
        if labels != self.labels():
            write_file(self.path / LABELS, json.dumps(labels).encode())

    def check_usable(self) -> None:
        """Refuse a path that holds anything but a run, or what a first save left when it was cut short."""
        names = {path.name for path in self.path.iterdir()} if self.path.exists() else set()
        if INDEX in names:
            return
        data = set(filter(_DATA_FILE.fullmatch, names))
        cut_short = DRAFT in names and all("-000001" in name for name in data)
        if data - self.index.get("files", {}).keys() and not cut_short:
            raise FileExistsError(
                f"{self.path} holds a run's files but no {INDEX}. Restore that from a copy, or choose a new or empty "
                "folder. The weights are in the state file, under agent/."
            )
        if not self.index and any(not name.startswith(".") for name in names - data - {LOCK, LABELS, DRAFT}):
            raise FileExistsError(f"{self.path} holds files but no {INDEX}. Choose a new or empty folder.")

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Be the only writer, and one that has seen the latest save. What has been deleted is written again."""
        self.check_usable()
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise RuntimeError(f"Another experiment is writing to {self.path}. Stop it first.") from None
        try:
            if self._read_index() not in ({}, self.index):
                raise RuntimeError(
                    f"{self.path} has changed since this experiment read it: another experiment has saved there. Load "
                    "it again to go on from there, or keep this one with save(folder=...)."
                )
            yield
        finally:
            self._lock.release()

    def read(self, name: str) -> bytes:
        path = self.path / Path(name).name
        stamp, data = _stamp(path), path.read_bytes()
        if zlib.crc32(data) != self.index["files"][name]:
            raise ValueError(f"{path} is damaged: it fails its checksum. {_remedy(name)}")
        self._stamps[name] = stamp
        return data

    def is_whole(self, name: str) -> bool:
        """A file is read again only if it has been touched since this object wrote or read it."""
        try:
            if self._stamps.get(name) != _stamp(self.path / Path(name).name):
                self.read(name)
        except (OSError, ValueError):
            return False
        return True

    def write(self, name: str, data: bytes) -> dict[str, int]:
        """Write a file to the disk, and give its entry for the index's `files`."""
        try:
            if not self.index and _DATA_FILE.fullmatch(name):  # tells a first save that is cut short from a lost index
                (self.path / DRAFT).touch()
            with open(self.path / name, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            self._remove_unlisted()
            advice = "The previous save is whole, and the model is still in memory: save() again, or to another folder"
            raise OSError(error.errno, f"{error.strerror}. {advice}", str(self.path / name)) from None
        self._stamps[name] = _stamp(self.path / name)
        return {name: zlib.crc32(data)}

    def commit(self, index: dict[str, Any]) -> None:
        text = json.dumps({"format": FORMAT, **index}, indent=1)
        self.write(DRAFT, text.encode())
        os.replace(self.path / DRAFT, self.path / INDEX)
        self.index = json.loads(text)
        if os.name == "posix":  # the new index must be on the disk before the old one's files go
            directory = os.open(self.path, os.O_RDONLY)
            with contextlib.suppress(OSError):  # some network file systems cannot do this
                os.fsync(directory)
            os.close(directory)
        self._remove_unlisted()

    def delete(self) -> None:
        """Remove the run's own files, and the folder if nothing else is in it."""
        with self.writing():
            names = [INDEX, DRAFT, *self._data_files(self.index)]
            with contextlib.suppress(ValueError):  # a file of that name that is not a sweep's
                names += [LABELS] * ("env" in self.labels())
            for name in names:
                (self.path / name).unlink(missing_ok=True)
            tensorboard.remove_events(self.path / "tensorboard")
        (self.path / LOCK).unlink(missing_ok=True)
        for folder in self.path / "tensorboard", self.path:
            with contextlib.suppress(OSError):
                folder.rmdir()
        self.index = {}

    def _data_files(self, index: dict[str, Any]) -> list[str]:
        """Those that a save up to the next can have written. A user's metrics-20240313.json is not among them."""
        matches = (_DATA_FILE.fullmatch(path.name) for path in self.path.iterdir())
        return [match[0] for match in matches if match and int(match[1] or 0) <= index.get("number", 0) + 1]

    def _remove_unlisted(self) -> None:
        index = self._read_index() or self.index
        listed = index.get("files", {})
        self._stamps = {name: stamp for name, stamp in self._stamps.items() if name in listed}
        for name in self._data_files(index):
            if name not in listed:
                (self.path / name).unlink()

    def _read_index(self) -> dict[str, Any]:
        path = self.path / INDEX
        try:
            index = json.loads(path.read_bytes())
            newer = index["format"] > FORMAT
            if not newer and (missing := _SECTIONS - index.keys()):
                raise KeyError(*missing)
            index = migrations.index(index)
        except FileNotFoundError:
            return {}
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ValueError(f"{path} is damaged, or is not a run's index: {error!r}") from None
        if newer:
            raise ValueError(f"{path} has format {index['format']}; this version reads up to {FORMAT}. Upgrade it.")
        return index


def _stamp(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _remedy(name: str) -> str:
    return "Restore it from a copy." + _WITHOUT.get(Path(name).name.partition("-")[0], "")
