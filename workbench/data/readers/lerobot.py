"""A LeRobot dataset of version 3, in which many episodes share each Parquet file and each video."""

import functools
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from workbench.data.readers import frames
from workbench.data.readers.budget import Budget
from workbench.data.readers.columns import Layout, listed
from workbench.data.readers.formats import read_table
from workbench.data.readers.rows import Found, episodes_of


def episodes(folder: Path, layout: Layout, budget: Budget) -> Iterator[Found]:
    info = json.loads((folder / "meta" / "info.json").read_text("utf-8-sig"))
    if not str(version := info.get("codebase_version")).startswith("v3"):
        raise ValueError(f"{folder} is a LeRobot dataset of {version}. Convert it to v3.0 with LeRobot's own script.")
    kinds = {name: feature["dtype"] for name, feature in info["features"].items()}
    pictured = [name for name in kinds if kinds[name] in ("video", "image")]
    usual = [name for name in kinds if name in (*pictured, "state") or name.startswith("observation")]
    keys = listed(layout.observations) or [name for name in usual if kinds[name] != "string"]
    cameras = [key for key in keys if key in pictured]
    budget.check(folder, len(cameras) * info["total_frames"] * budget.frame_bytes)  # taken as each video is read
    layout = layout._replace(observations=[key for key in keys if key not in cameras])

    places: dict[int, dict[str, Any]] = {}  # where each episode's frames are
    for path in sorted(folder.glob("meta/episodes/*/*.parquet")):
        places |= {int(x["episode_index"]): x for x in read_table(path, layout, budget).frame.to_dict("records")}
    read = functools.lru_cache(len(cameras))(lambda path: frames.read_timed(path, budget))

    def filmed(key: str, episode: int, times: np.ndarray) -> np.ndarray:
        if episode not in places:
            raise ValueError(f"{folder / 'meta' / 'episodes'} does not list the episode {episode}.")
        chunk, file, start = (
            places[episode][f"videos/{key}/{x}"] for x in ("chunk_index", "file_index", "from_timestamp")
        )
        path = folder / info["video_path"].format(video_key=key, chunk_index=int(chunk), file_index=int(file))
        if ".." in path.parts[len(folder.parts) :] or not path.is_relative_to(folder):
            raise ValueError(f"{folder} names the video {path}, which is outside it.")
        (video, shown), slack = read(path), 0.5 / info["fps"]
        at = np.searchsorted(shown, start + times - slack).clip(max=len(shown) - 1)
        if (missing := np.abs(shown[at] - start - times) > slack).any():
            raise ValueError(f"{path} lacks frame {missing.argmax()} of the episode {episode}.")
        return video[at]

    for path in sorted(folder.glob("data/*/*.parquet")):
        table, videos = read_table(path, layout, budget), {}
        numbers, times = (table.numbers(table.find(name)).ravel() for name in ("episode_index", "timestamp"))
        for key in cameras:
            if kinds[key] == "image":
                pictures = (frames.read_picture(io.BytesIO(cell["bytes"])) for cell in table.frame[key])
                videos[key] = frames.gathered(path, len(numbers), pictures, budget)
                continue
            videos[key] = np.empty((len(numbers), *budget.size[::-1], 3), np.uint8)
            for episode in np.unique(numbers).tolist():
                videos[key][numbers == episode] = filmed(key, episode, times[numbers == episode])
        yield from episodes_of(table, layout, budget, videos)
