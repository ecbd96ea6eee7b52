"""Replay and metrics on disk. A save writes only the steps and rows that are new, and the states that have changed."""

import json
from typing import Any

import numpy as np
import safetensors.numpy

from workbench.data.replay import Replay
from workbench.runs import migrations
from workbench.runs.folder import RunFolder

BYTES_PER_FILE = 2**27  # of steps or states, which bounds the extra memory that a save or a load takes
MOST_COPIES = 3  # of the latent states in the listed files, before they are written once more in full
FEW_ROWS = 1000  # a last file of metrics with fewer is written again with the new rows, so that files stay few


def save_replay(replay: Replay, folder: RunFolder, number: int) -> tuple[dict[str, Any], dict[str, int]]:
    """Gives the lists of files for the index's `replay`, and the entries of its `files`."""
    earlier, files = folder.index.get("replay"), dict(folder.index.get("files", {}))
    if not earlier or not all(folder.is_whole(part["file"]) for part in earlier["steps"] + earlier["latents"]):
        earlier = {"steps": [], "latents": [], "clock": 0}

    steps = [span for span in earlier["steps"] if (span["end"] > replay.oldest).any()]
    first = np.maximum(steps[-1]["end"] if steps else 0, replay.oldest)
    while (first < replay.added).any():
        end = np.minimum(first + max(1, BYTES_PER_FILE * replay.capacity // replay.nbytes), replay.added)
        slots, name = replay.slots(first, end), f"steps-{number:06}-{len(steps)}.safetensors"
        rows = {field: array[slots] for field, array in replay.arrays.items() if field not in replay.rewritten}
        files |= folder.write(name, safetensors.numpy.save(rows))
        steps.append({"file": name, "first": first.tolist(), "end": end.tolist()})
        first = end

    latents, (streams, positions) = list(earlier["latents"]), replay.slots(replay.oldest, replay.added)
    changed = replay.written[streams, positions] > earlier["clock"]
    if not latents or sum(part["rows"] for part in latents) + changed.sum() > MOST_COPIES * len(streams):
        latents, changed = [], np.ones_like(changed)
    streams, positions = streams[changed], positions[changed]
    count = max(1, BYTES_PER_FILE // sum(replay.arrays[field][0, 0].nbytes for field in replay.rewritten))
    for at in range(0, len(streams), count):
        slots = streams[at : at + count], positions[at : at + count]
        rows = {field: replay.arrays[field][slots] for field in replay.rewritten}
        name = f"latents-{number:06}-{len(latents)}.safetensors"
        files |= folder.write(name, safetensors.numpy.save(rows | {"stream": slots[0], "position": slots[1]}))
        latents.append({"file": name, "rows": len(slots[0])})

    return {"steps": steps, "latents": latents}, {part["file"]: files[part["file"]] for part in steps + latents}


def restore_replay(replay: Replay, folder: RunFolder) -> None:
    saved = folder.index["replay"]
    for part in saved["steps"] + saved["latents"]:  # oldest first, so that newer rows overwrite them
        rows = safetensors.numpy.load(folder.read(part["file"]))
        if "stream" in rows:
            slots = rows.pop("stream"), rows.pop("position")
        else:
            slots = replay.slots(np.array(part["first"]), np.array(part["end"]))
        if "mask" in rows:
            replay.expect_masks()
        for field, values in rows.items():
            replay.arrays[migrations.STATE_FIELDS.get(field, field)][slots] = values


def save_metrics(rows: list[dict[str, Any]], folder: RunFolder, number: int) -> tuple[dict[str, int], dict[str, int]]:
    """Gives the index's `metrics`, and the entries of its `files`."""
    counts = dict(folder.index.get("metrics", {}))
    if not all(map(folder.is_whole, counts)) or sum(counts.values()) > len(rows):
        counts = {}
    if counts and next(reversed(counts.values())) < FEW_ROWS:
        counts.popitem()
    files, new = {name: folder.index["files"][name] for name in counts}, rows[sum(counts.values()) :]
    name = f"metrics-{number:06}.json"
    return counts | {name: len(new)}, files | folder.write(name, json.dumps(new).encode())
