"""Starting from another run's weights."""

import collections
import os

from torch import Tensor

from workbench.models.nested import under
from workbench.models.nn.scaling import Scale
from workbench.runs import migrations
from workbench.runs.folder import RunFolder
from workbench.runs.run import Run, read_state


def take_what_fits(run: Run, path: str | os.PathLike[str]) -> str:
    """Copy each tensor that has the same name and shape in the run at `path`, and say what was taken."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"init is the folder of a saved run, not {type(path).__name__}. Call save(folder) on that run.")
    if not (folder := RunFolder(path)).index:
        raise FileNotFoundError(f"There is no saved run in {folder.path} for init to start from.")
    model, theirs = run.trainer.model, dict[str, Tensor]()
    folder.read_whole(lambda: theirs.update(migrations.weights(under("agent", read_state(folder)), model)))

    def differ(kind: str) -> bool:
        ours, saved = (
            {name: x for name, x in spaces.items() if name.startswith(kind)}
            for spaces in (run.spaces["spaces"], folder.index["spaces"])
        )
        return ours != saved

    unfit = sum(model.declared("task_statistics") + model.declared("action_weights") * differ("action"), ())
    if differ("observation"):
        unfit += tuple(f"{name}." for name, module in model.named_modules() if isinstance(module, Scale))
    if "legal.out.weight" in theirs and not differ("action"):
        model.expect_masks()
    fits = {
        name: theirs[name]
        for name, value in model.state_dict().items()
        if name in theirs and theirs[name].shape == value.shape and not name.startswith(unfit)
    }
    taken, total = collections.Counter[str](), collections.Counter[str]()
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            total[part := name.partition(".")[0]] += weight.numel()
            taken[part] += weight.numel() * (name in fits)
    if not taken.total():
        raise ValueError(f"No weight of {folder.path} fits this experiment. Use the same preset and size.")
    model.load_state_dict(fits, strict=False)
    shares = [
        part + f" ({min(count / total[part], 0.99):.0%})" * (count < total[part]) for part, count in (+taken).items()
    ]
    new = [part for part in total if not taken[part]]
    return f"{', '.join(shares)} from {folder.path.name}" + (f"; new: {', '.join(new)}" if new else "")
