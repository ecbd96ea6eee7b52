"""Videos, GIFs and pictures as (frames, height, width, 3). Each frame is resized as it is read."""

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, ImageSequence, UnidentifiedImageError

from workbench.checks import extra
from workbench.data.readers.budget import Budget

VIDEOS = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".gif")
PICTURES = (".png", ".jpg", ".jpeg", ".bmp", ".webp", ".tif", ".tiff")
GIF_TICK = 10  # the milliseconds in which a GIF counts time


def natural_order(path: Path) -> list[Any]:
    """In which frame2 comes before frame10."""
    return [int(part) if number % 2 else part.casefold() for number, part in enumerate(re.split(r"(\d+)", path.stem))]


def gathered(path: Path, count: int, frames: Iterable[np.ndarray], budget: Budget) -> np.ndarray:
    """Up to `count` frames, which are refused before any is decoded if there is no memory for them."""
    budget.take(path, count * budget.frame_bytes)
    video, done = np.empty((count, *budget.size[::-1], 3), np.uint8), 0
    for done, frame in enumerate(itertools.islice(frames, count), 1):
        video[done - 1] = budget.resized(frame)
    return video[:done]


def read_video(path: Path, budget: Budget) -> np.ndarray:
    return _read_gif(path, budget) if path.suffix.lower() == ".gif" else read_timed(path, budget)[0]


def read_timed(path: Path, budget: Budget) -> tuple[np.ndarray, np.ndarray]:
    """The frames, and the time of each in seconds."""
    av, times = extra("av", "data"), []

    def opened(file: Any) -> Any:
        return av.open(file, options={"protocol_whitelist": "none"})  # a playlist could name other files, or a host

    def decoded(container: Any) -> Iterator[np.ndarray]:
        for frame in container.decode(video=0):
            times.append(frame.time)
            yield np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))

    if not path.stat().st_size:
        raise ValueError(f"{path} is empty. Remove it, or record it again.")
    try:
        with path.open("rb") as file, opened(file) as container:
            count = sum(x.size > 0 for x in container.demux(video=0))  # the header may count only the first fragment
        with path.open("rb") as file, opened(file) as container:
            return gathered(path, count, decoded(container), budget), np.array(times, float)
    except (av.FFmpegError, IndexError, OSError) as error:
        raise ValueError(f"{path} is damaged after {len(times)} frames, or is no video: {error}") from None


def _read_gif(path: Path, budget: Budget) -> np.ndarray:
    """Writers merge equal frames into one that lasts longer, so each is repeated for as long as it is shown."""
    with _picture(path) as gif:
        budget.check(path, gif.n_frames * budget.frame_bytes)
        lengths = np.array([frame.info.get("duration") or 100 for frame in ImageSequence.Iterator(gif)])
        single = lengths <= lengths.min() + GIF_TICK  # 25 ms a frame is stored as 20 and 30 in turn
        repeats = np.where(single, 1, (lengths / lengths[single].mean()).round().astype(int))
        frames = (np.asarray(frame.convert("RGB")) for frame in ImageSequence.Iterator(gif))
        shown = itertools.chain.from_iterable(map(itertools.repeat, frames, repeats))
        return gathered(path, repeats.sum(), shown, budget)


def read_pictures(paths: list[Path], budget: Budget) -> np.ndarray:
    numbers = [[part for part in natural_order(path) if isinstance(part, int)] for path in paths]
    if all(len(found) == 1 for found in numbers):
        steps = np.diff(np.ravel(numbers))
        if (uneven := (steps <= 0) | (steps > 1.5 * steps.min())).any():
            before, after = paths[uneven.argmax() :][:2]
            raise ValueError(
                f"There is a gap between {before} and {after.name}. Number the frames evenly, or give each episode a "
                "folder of its own."
            )
    return gathered(paths[0].parent, len(paths), map(read_picture, paths), budget)


def read_picture(path: Any) -> np.ndarray:
    with _picture(path) as picture:
        if picture.mode.startswith(("I", "F")):
            raise ValueError(f"{path} has over 8 bits a value. Convert the frames to 8 bits, or to an .npz of floats.")
        return np.asarray(ImageOps.exif_transpose(picture).convert("RGB"))


def _picture(path: Any) -> Any:
    try:
        return Image.open(path, formats=("PNG", "JPEG", "BMP", "WEBP", "TIFF", "GIF"))
    except (UnidentifiedImageError, Image.DecompressionBombError) as error:
        raise ValueError(f"{path} is damaged, or is no picture: {error}") from None
