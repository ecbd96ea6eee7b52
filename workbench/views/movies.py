"""RGB frames to the bytes of a GIF or an MP4."""

import io
from collections.abc import Iterator
from fractions import Fraction

import numpy as np
from PIL import Image

from workbench.checks import extra


def gif(frames: Iterator[np.ndarray], fps: float) -> bytes:
    buffer, pages = io.BytesIO(), (Image.fromarray(x).quantize(method=Image.Quantize.FASTOCTREE) for x in frames)
    next(pages).save(buffer, format="gif", save_all=True, append_images=pages, duration=1000 / fps, loop=0)
    return buffer.getvalue()


def mp4(frames: Iterator[np.ndarray], fps: float) -> bytes:
    """H.264 as browsers play it, which needs even sides."""
    av, buffer = extra("av", "data"), io.BytesIO()
    with av.open(buffer, "w", "mp4") as container:
        stream = container.add_stream("libx264", Fraction(fps).limit_denominator(100), pix_fmt="yuv420p")
        for number, frame in enumerate(frames):
            even = np.pad(frame, [(0, len(frame) % 2), (0, frame.shape[1] % 2), (0, 0)], "edge")
            if not number:
                stream.height, stream.width, _ = even.shape
            container.mux(stream.encode(av.VideoFrame.from_ndarray(even, "rgb24")))
        container.mux(stream.encode())
    return buffer.getvalue()


MOVIES = {".gif": gif, ".mp4": mp4}
