"""Reading a Minari dataset that is on this machine. Its environment is never made, and nothing is downloaded."""

import os
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from workbench.checks import extra
from workbench.data.episode import Episode
from workbench.models import nested
from workbench.models.base import Model


def is_dataset(data: Any) -> bool:
    """Whether this is a `MinariDataset`, or the id or folder of one."""
    minari = sys.modules.get("minari")
    return isinstance(data, str | os.PathLike) or (minari is not None and isinstance(data, minari.MinariDataset))


def is_folder(path: Path) -> bool:
    """Whether a dataset is stored here, as HDF5, Arrow or Parquet."""
    places = [x for x in (path, path / "data") if (x / "metadata.json").is_file()]
    return any(any(x.glob("*.hdf5")) or (x / "0" / "metadata.json").is_file() for x in places)


def episodes(dataset: Any, model: Model) -> Iterator[Episode]:
    if isinstance(dataset, str | os.PathLike):
        dataset = _open(dataset)
    for number, data in enumerate(dataset.iterate_episodes()):
        try:
            if not number:
                _check_meaning("Observation", dataset.observation_space, model.observations.space)
                _check_meaning("Action", dataset.action_space, model.actions.space)
                _warn_of_jpeg(dataset, model)
            yield _episode(data)
        except ValueError as error:
            raise ValueError(f"Episode {number}: {error} Nothing was added.") from None


def read(folder: Path, reserve: Callable[[Path, float], None]) -> Iterator[Episode]:
    dataset = _open(folder)
    leaves = (leaf for _, leaf in nested.leaves(dataset.observation_space, "").values() if leaf.shape is not None)
    reserve(folder, dataset.total_steps * sum(np.prod(x.shape or ()) * np.dtype(x.dtype).itemsize for x in leaves))
    return map(_episode, dataset.iterate_episodes())


def _episode(data: Any) -> Episode:
    if data.terminations[:-1].any() or data.truncations[:-1].any():
        raise ValueError("It goes on after a termination or truncation.")
    return Episode(data.observations, data.actions, data.rewards, bool(data.terminations[-1:].any()))


def _open(name: str | os.PathLike[str]) -> Any:
    minari = extra("minari", "minari")
    given = Path(name).expanduser()
    folder = given if given.is_dir() else minari.storage.get_dataset_path(str(given))
    found = [path for path in (folder / "data", folder) if (path / "metadata.json").is_file()]
    if not found:
        raise FileNotFoundError(
            f"There is no Minari dataset in {folder}. Give a dataset's folder, or fetch it first: minari download ID"
        )
    metadata = minari.dataset.minari_storage.MinariStorage.read_raw_metadata(found[0])
    if not {"observation_space", "action_space"} <= metadata.keys():
        raise ValueError(
            f"{folder} does not record its spaces, so Minari would run the environment code that it names. "
            "If you trust it, pass minari.load_dataset(...) instead."
        )
    return minari.MinariDataset(found[0])


def _check_meaning(kind: str, theirs: gym.Space, ours: gym.Space) -> None:
    """Refuse values that could fit our space yet mean something else: other choices, or actions in other units."""
    leaves = nested.leaves(theirs, kind.lower())
    for name, (_, leaf) in nested.leaves(ours, kind.lower()).items():
        other = leaves.get(name, ((), leaf))[1]  # a missing key is found with the values
        bounds = ("low", "high") if kind == "Action" else ()
        if nested.class_counts(other) != nested.class_counts(leaf) or any(
            _listed(other, field) != _listed(leaf, field) for field in ("start", *bounds)
        ):
            raise ValueError(f"{kind} key {name!r} is {other} in the dataset, but {leaf} here.")


def _warn_of_jpeg(dataset: Any, model: Model) -> None:
    """Minari takes any large array of bytes for a photograph."""
    from minari.dataset.minari_storage import is_image_space

    leaves = nested.leaves(dataset.observation_space, "observation")
    lossy = [name for name, (_, leaf) in leaves.items() if name in model.observations.shapes and is_image_space(leaf)]
    if lossy and dataset.storage.jpeg_encoding:
        warnings.warn(
            f"Minari stored {lossy} as JPEG, so the values differ from those of the environment, which ruins a grid "
            "of ids. To keep them exact, record the dataset with jpeg_encoding=False.",
            stacklevel=5,
        )


def _listed(space: gym.Space, field: str) -> list[float]:
    return np.ravel(getattr(space, field, [])).astype(np.float32).tolist()
