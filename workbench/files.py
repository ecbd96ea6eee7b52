"""Writing the files that a user asks for."""

import errno
import os
import shutil
import uuid
from pathlib import Path


def write_file(path: str | os.PathLike[str], data: bytes) -> Path:
    """Write `data` whole or not at all, and give the path. A link is followed, and a file keeps its permissions."""
    path = Path(path).expanduser()
    try:
        if path.exists() and not path.is_file():  # a pipe or a device must not be replaced
            path.write_bytes(data)
        else:
            _replace(Path(os.path.realpath(path)), data)
    except OSError as error:
        raise OSError(error.errno, f"{error.strerror}. Nothing was written to", str(path)) from None
    return path


def _replace(target: Path, data: bytes) -> None:
    if target.exists() and not os.access(target, os.W_OK):  # renaming needs only the folder's permission
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    if not target.parent.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
