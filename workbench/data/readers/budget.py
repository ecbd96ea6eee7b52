"""The memory that reading may take, and the size to which frames are scaled."""

import dataclasses
from pathlib import Path

import cv2
import numpy as np


@dataclasses.dataclass
class Budget:
    """The bytes that may still be read, and the (width, height) of a frame."""

    left: float
    size: tuple[int, int]

    def check(self, path: Path, count: float) -> None:
        if count > self.left:
            raise MemoryError(
                f"{path} would take {count / 2**30:.3g} GiB, and {self.left / 2**30:.3g} GiB are left of the limit. "
                "Read fewer files, lower the size of the frames, or raise limit_gib."
            )

    def take(self, path: Path, count: float) -> None:
        self.check(path, count)
        self.left -= count

    @property
    def frame_bytes(self) -> int:
        return 3 * self.size[0] * self.size[1]

    def resized(self, frame: np.ndarray) -> np.ndarray:
        return cv2.resize(frame, self.size, interpolation=cv2.INTER_AREA).reshape(*self.size[::-1], -1)

    def shrunk(self, values: np.ndarray) -> np.ndarray:
        """Resize an array of frames that are too large. Any other array, such as a small grid of ids, stays."""
        if values.dtype == np.uint8 and values.ndim in (3, 4) and (np.array(values.shape[2:0:-1]) > self.size).all():
            return np.stack([self.resized(frame) for frame in values])
        return values
