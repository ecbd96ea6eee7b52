"""The one object that a notebook holds."""

import contextlib
import copy
import functools
import inspect
import math
import os
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

import pandas as pd
from pydantic import Field

from workbench.checks import Count, Index, NonNegative, Share, check_names, checked, extra
from workbench.data import minari_data, offline, recorded
from workbench.data.episode import Episode, take
from workbench.data.replay import GIB
from workbench.data.vectors import open_vector
from workbench.envs.recordings import RECORDINGS
from workbench.envs.source import Env, EnvSource, EvaluationGame
from workbench.files import write_file
from workbench.keywords import spell_out_keywords
from workbench.models.actions import Actions
from workbench.models.base import Model
from workbench.models.observations import Observations
from workbench.models.registry import build_model, preset_for, resolve_settings, split_keywords
from workbench.models.sequences import State
from workbench.runs import identity, transfer
from workbench.runs.folder import INDEX, RunFolder
from workbench.runs.run import Run
from workbench.runs.tensorboard import writing
from workbench.settings import UNSAVED, Settings
from workbench.training import advice, loop
from workbench.training import validation as validating
from workbench.training.devices import choose_device
from workbench.training.learner import trainable
from workbench.training.rehearsal import rehearse
from workbench.training.trainer import Trainer, seeds
from workbench.using import bands, forecasting, inference, page, policies
from workbench.using.forecast import Forecast
from workbench.using.onnx_policy import onnx_policy
from workbench.using.readonly import ReadOnlyModel

Folder = str | os.PathLike[str]


class Experiment(ReadOnlyModel):
    """A world model with its agent, its environment and its replay.

    Args:
        env: An environment's name, or a function that makes a new environment at each call: Gymnasium's, a
            `VectorEnv`, or a PettingZoo parallel one (docs/teams.md).
        preset: "paper" is DreamerV3 as published, and so are "atari100k", "dmc_proprio", "dmc_vision" and "crafter".
            "quick" is our faster form of it. "grid" and "tiles" are other models, for images.
        seed: Decides the first weights, the sampling and the environments' episodes.
        folder: Where the run is saved. If it holds this run already, the experiment carries on with it.
        env_options: For `make_env`, where `env` is a name.
        pixels: Learn from the rendered picture.
        init: The folder of another run. A new run starts from those of its weights that fit.
        tensorboard: Also write the metrics to `folder`/tensorboard.
    """

    def __init__(
        self,
        env: Env,
        preset: str = "quick",
        seed: int = 0,
        folder: Folder | None = None,
        *,
        env_options: Mapping[str, Any] | None = None,
        pixels: bool = False,
        init: Folder | None = None,
        tensorboard: bool = False,
        **settings: Any,
    ) -> None:
        keywords = {"seed": seed, **settings}
        preset = preset_for(preset, keywords)
        resolve_settings(preset, keywords)  # refuses bad settings before an environment is made
        given, parts = split_keywords(keywords)
        saved = None if folder is None else RunFolder(folder)
        index = saved.index if saved else {}
        source = EnvSource(env, {**(env_options or {}), **({"pixels": True} if pixels else {})})
        source.options = identity.options_to_resume(index, source.name, source.options)
        with self._opening(source):
            fresh = identity.settings_for(source.open(1)[0], preset, keywords)
            self._build(identity.settings_to_resume(index, preset, keywords, fresh), parts)
            if saved:
                self._run.take_over(saved)
                if source.name is None and self.trainer.collector.task_has_changed(source.opens_only_once):
                    raise ValueError(
                        f"The environment has changed since {saved.path} was trained: the same actions give other "
                        "observations, rewards or endings. Choose a new folder, with init= to start from the old "
                        "weights. To go on with both tasks in one replay, use Experiment.load(folder, env)."
                    )
            self._run.call = {"preset": preset, "given": sorted(given.keys() - UNSAVED)}
            if init is not None and not (self._run.home and self._run.home.index):
                self._run.began_from = transfer.take_what_fits(self._run, init)
            self._finish_opening(tensorboard)

    @classmethod
    @checked
    def from_data(cls, episodes: Any, validation: Any = 0.2, preset: str = "quick", **keywords: Any) -> Any:
        """An experiment with no environment, which learns from `episodes`.

        `validation` is the share of them to hold out, or other episodes. It takes any other keyword of `Experiment`.
        Its spaces are inferred; see docs/recorded.md.
        """
        if refused := keywords.keys() & {"env", "env_options", "pixels", "eval_every", "env_workers"}:
            raise ValueError(f"{', '.join(refused)} needs a simulator. Leave it out.")
        training, held_out, options = offline.prepare(episodes, validation)
        self = cls(RECORDINGS, preset, env_options=options, **offline.settings_for(training, options) | keywords)
        if not self.trainer.replay.added.any():
            for episode in held_out.episodes:  # so that a fault in one shows now
                recorded.checked_steps(self._model, episode)
            # The user's own may overlap with the rest, and a share that was split off cannot.
            kept_out = held_out.episodes if isinstance(options["validation"], str) else []
            if not recorded.add_episodes(self.trainer.replay, training, None, kept_out, grows=True):
                raise ValueError("Every step is in validation too, so none is left to train on. Give other episodes.")
        self._run.held_out = held_out
        self._finish_opening(self._tensorboard)
        return self

    def _finish_opening(self, tensorboard: bool) -> None:
        if tensorboard and extra("tensorboard", "tensorboard") and self.folder is None:
            raise ValueError("TensorBoard's files go into the run's folder. Give a folder.")
        self._tensorboard, space = tensorboard, self._model.observations.space
        self._source.firsts[:] = [take(space, episode.observations, 0) for episode in self.validation]

    @classmethod
    def load(
        cls,
        folder: Folder,
        env: Env | None = None,
        *,
        env_options: Mapping[str, Any] | None = None,
        update: int | None = None,
        replay: bool = True,
        salvage: bool = False,
        tensorboard: bool = False,
        **changes: Any,
    ) -> Self:
        """Open a saved run, to look at or to train further, with `changes` to its settings; see docs/runs.md.

        Pass `env` if the run's was a function, and any parts of your own. With `replay=False`, this is a copy with no
        replay and no folder. `update` opens a snapshot, and `salvage` leaves out damaged metrics.
        """
        saved, replay, self = RunFolder(folder), replay and update is None, cls.__new__(cls)
        settings, before = identity.settings_to_load(saved, env, replay, changes), saved.index["env"]
        source = EnvSource(before["name"] if env is None else env, env_options or {})
        if source.name == before["name"]:
            source.options = before["options"] | source.options
        with self._opening(source):
            self._build(settings, split_keywords(changes)[1])
            self._run.load(saved, replay, salvage)
            self._finish_opening(tensorboard)
        return self if update is None else self.at(update)

    @contextlib.contextmanager
    def _opening(self, source: EnvSource) -> Iterator[None]:
        self._source, self._closing, self._is_snapshot = source, contextlib.ExitStack(), False
        self._lock, self._advised = loop.ExperimentLock(), set[str]()
        self._bands: dict[tuple[Any, ...], bands.Band] = {}  # the latest, by all that it depends on
        self._closing.callback(source.close)
        with contextlib.ExitStack() as on_error:
            on_error.callback(self.close)
            yield
            on_error.pop_all()

    def _build(self, settings: Settings, parts: Mapping[str, Any]) -> None:
        source, game = self._source, self._source.open(1)[0]
        observations, actions = Observations(game.observation_space, settings.key_kinds), Actions(game.action_space)
        observations.warn_of_unread()
        model = build_model(observations, actions, settings, parts, seeds(settings.seed)[0])
        rehearse(model.to(choose_device(settings.device)))
        vector = open_vector(source, settings, observations, actions)
        self._closing.callback(vector.close)
        self.trainer = Trainer(model, vector, len(game.names), game.statistics.get())
        env = {"name": source.name, "options": source.options}
        self._run = Run(self.trainer, env, identity.describe_spaces(model, game))
        super().__init__(model, game, functools.partial(_visit, source, self.trainer, self._lock))

    # What there is so far.

    @property
    def steps(self) -> int:
        """Steps of the training environments. In a team, all agents act in one step."""
        return self.trainer.steps

    @property
    def updates(self) -> int:
        """Updates of the weights so far."""
        return self.trainer.updates

    @property
    def metrics(self) -> pd.DataFrame:
        """One row per finished game, and one per `log_every` updates."""
        table = pd.DataFrame(list(self.trainer.rows))
        return table.reindex(columns=list(dict.fromkeys(["step", "update", "seconds", "score", "length", *table])))

    @property
    def settings(self) -> Settings:
        """The settings in force, as attributes."""
        return self.trainer.settings

    @property
    def folder(self) -> Path | None:
        """Where the run is saved, if anywhere."""
        return self._run.folder.path if self._run.folder else None

    @property
    def is_behind(self) -> bool:
        """Whether another experiment, perhaps in another kernel, has since saved in this one's folder."""
        folder = self._run.folder
        return folder is not None and (folder.path / INDEX).exists() and folder.has_moved_on()

    @property
    def has_simulator(self) -> bool:
        """False if it was made by `from_data`."""
        return self._source.name != RECORDINGS

    @property
    def validation(self) -> list[Episode]:
        """The episodes that `from_data` has held out."""
        return self._run.held_out.episodes

    def example(self, steps: int, seed: int = 0, policy: str = "agent") -> Episode:
        """An episode to look at: a fresh one, at random if there is no agent, or else part of a held-out one."""
        if self.has_simulator or not self.validation:
            return self.record(steps, seed, policy if self._model.has("policy") else "random")
        episode = self.validation[seed % len(self.validation)]
        first = steps * (seed // len(self.validation) % max(len(episode) // steps, 1))
        return episode.part(first, first + steps)

    def status(self) -> str:
        """The totals, and the mean score of the last few games."""
        return self.trainer.status()

    def advice(self) -> dict[str, str]:
        """What is going wrong now, as sentences by a name that stays the same."""
        return advice.advice(self.trainer)

    def __repr__(self) -> str:
        return f"{self.description()}\n  so far  {self.status()}"

    @property
    def title(self) -> str:
        return f"Experiment on {self._source.name or getattr(self._source.env, '__name__', 'a function')}"

    def description(self) -> str:
        model, replay = self._model, self.trainer.replay
        keys = [f"{key.name} ({key.kind}, {'×'.join(map(str, key.shape))})" for key in model.observations.keys]
        parameters = sum(weight.numel() for weight in trainable(model).values())
        facts = {
            "agents": self._game.is_team and f"{', '.join(map(str, self._game.names))}, sharing one model",
            "reads": ", ".join(keys + [f"{name} (left out)" for name in model.observations.ignored]),
            "model": f"{model.describe()}, {parameters:,} parameters, on {model.device}",
            "yours": ", ".join(model.own),
            "took": self._run.began_from,
            "replay": f"up to {replay.capacity * replay.streams:,} steps, {replay.nbytes / GIB:.1f} GiB when full",
            "folder": self.folder.name if self.folder else "none, so nothing is saved",
        }
        return "\n".join([self.title, *(f"  {label:7} {text}" for label, text in facts.items() if text)])

    def rendering_env(self) -> Any:
        """Like `make_env`, in the render mode "rgb_array" if the environment is given by name."""
        visit = _visit(self._source.rendering(), self.trainer, self._lock)
        return policies.OnePlayerView(visit, self._name(None), self._player(random=False))

    def _usual_length(self) -> int | None:
        """That of the longest game, if games have been cut off at that length more than once."""
        replay, lengths = self.trainer.replay, [row["length"] for row in self.trainer.rows if "length" in row]
        cut_off = (replay.latest("is_last") & ~replay.latest("is_terminal")).any()
        return max(lengths) if cut_off and lengths and lengths.count(max(lengths)) > 1 else None

    # Training.

    def add_episodes(self, data: Episode | Iterable[Episode] | Folder) -> int:
        """Add an `Episode`, several, or a local Minari dataset to replay, and give their number of steps."""
        episodes: Any = minari_data.episodes(data, self._model) if minari_data.is_dataset(data) else data

        def states(episode: Episode, seed: int) -> State:
            with inference.looking(self._model, seed) as model:
                return inference.observe(model, episode, len(episode)).states

        listed, replay = episodes if isinstance(episodes, Iterable) else [episodes], self.trainer.replay
        with self._lock.changing():  # an untrained model's states are of no use, and updates write them anyway
            if added := recorded.add_episodes(
                replay, listed, states if self.updates else None, self.validation, grows=not self.has_simulator
            ):
                self._run.best = None  # or forecasts might never use what is learnt from these
        return added

    @checked
    def train(
        self,
        seconds: NonNegative | None = None,
        steps: Index | None = None,
        updates: Index | None = None,
        *,
        collect: bool = True,
        progress: bool = True,
        advise: bool = True,
        callback: Callable[[], object] | None = None,
    ) -> None:
        """Train this much more, up to the first limit reached, then save if there is a folder.

        `callback()` is called after every step and update. With `collect=False`, it only learns from what replay
        holds. With `advise`, it warns once of each piece of `advice()`.
        """
        if self._is_snapshot:
            raise RuntimeError("A snapshot is only to look at. To train from it, save(folder) and pass that as init=.")
        if self._lock.closed:
            raise RuntimeError("This experiment is closed. Make a new one, or load it from its folder.")
        if not (collect := collect and self.has_simulator) and steps is not None:
            raise ValueError(
                "With collect=False or without a simulator, no steps are taken. Give updates= or seconds= instead."
            )
        if not collect and not self.trainer.replay.can_sample(length := self.settings.batch_length):
            raise ValueError(f"Replay holds no sequence of batch_length={length} steps. Call add_episodes() for more.")
        budget = loop.Budget(self.trainer, seconds=seconds, steps=steps, updates=updates)
        with self._lock.training(self.trainer), self._board() as write, self._run.training(self.stop):
            saved = time.monotonic()
            for _ in loop.turns(budget, self._lock.stopping, progress):
                self._source.borrower = None
                before = self.steps, self.updates
                self.trainer.advance(collect)
                self._keep_records(*before, advise)
                if self.folder and time.monotonic() - saved > self.settings.save_every:
                    self.save()
                    saved = time.monotonic()
                write()
                if callback is not None:
                    callback()
            self.trainer.log_updates()
            self._log_held_out_error()
            self._log_held_out_loss()

    def _board(self) -> contextlib.AbstractContextManager[Callable[[], None]]:
        if not (self._tensorboard and self.folder):
            return contextlib.nullcontext(lambda: None)
        self.save()  # a folder that holds other files must hold a run
        return writing(self.trainer.rows, self.folder / "tensorboard", "step" if self.has_simulator else "update")

    @functools.cached_property
    def _validation(self) -> validating.Validation:
        return validating.Validation(self._model, self._run.held_out)

    def _log_held_out_loss(self) -> None:
        if self.validation and self.updates and not self.trainer.has_logged("val/loss"):
            self.trainer.log({"val/loss": self._validation.loss()})

    def _log_held_out_error(self) -> None:
        """Only weights at which it is due are kept, so that it makes no difference where training has paused."""
        can_forecast = self.validation and self.updates and self._model.has("predict_observation")
        if can_forecast and not self.has_simulator and not self.trainer.has_logged("val/error"):
            self.trainer.log({"val/error": (error := self._validation.error())})
            if validating.error_is_due(self.updates) and error < (self._run.best.error if self._run.best else math.inf):
                weights = {name: x.to("cpu", copy=True) for name, x in self._model.state_dict().items()}
                self._run.best = validating.Best(self.updates, error, weights)

    def _keep_records(self, steps: int, updates: int, advise: bool) -> None:
        """Given the totals before the latest turn."""
        s = self.settings
        if s.eval_every and self.steps > steps and self.steps % s.eval_every == 0:
            self.trainer.log({"eval/score": float(self.evaluate(s.eval_episodes, seed=s.seed).mean())})
        if self.updates > updates and validating.error_is_due(self.updates):
            self._log_held_out_error()
        if self.updates > updates and self.updates % validating.EVERY == 0:
            self._log_held_out_loss()
        if s.keep_every and self.updates > updates and self.updates % s.keep_every == 0:
            self._run.keep()
        if advise and self.updates > updates and self.updates % advice.EVERY == 0:
            for name, sentence in self.advice().items():
                if name not in self._advised:
                    self._advised.add(name)
                    warnings.warn(sentence, stacklevel=6)

    def stop(self, wait: bool = True) -> None:
        """End a `train` that runs in another thread, and `wait` until it has saved. Safe to call at any time."""
        self._lock.stop(wait)

    # Forecasting.

    @checked
    def forecast(
        self,
        episode: Episode,
        start: Index | None = None,
        steps: Count | None = None,
        actions: Any = None,
        level: Annotated[Share, Field(gt=0, lt=1)] = 0.9,
        seed: Index = 0,
    ) -> Forecast:
        """What follows step `start` of `episode`, by default its last: a mean, and a band that holds a share `level`.

        It goes on for `steps`: by default 15, or one for each of `actions`. Without those, it follows the recorded
        ones, or in a run with an environment the agent's. See docs/forecasts.md.
        """
        self._model.require("predict_observation")
        start = len(episode) if start is None else start
        by_agent = actions is None and self.has_simulator and self._model.has("policy")
        plan, steps = forecasting.plan_for(self._model, episode, start, steps, actions, by_agent)
        model, update = self._best_model()
        band = self._bands.get(key := (update, steps, level, by_agent))
        if band is None and (self.has_simulator or self.validation):
            fresh = self.has_simulator and self._fresh_episodes(bands.FRESH, bands.LENGTH + steps, 0, by_agent)
            with inference.looking(model, 0):
                band = bands.calibrate(
                    model, offline.HeldOut(fresh) if fresh else self._run.held_out, steps, level, by_agent
                )
            self._bands = {key: band}
        if caveat := bands.caveat(band, steps, level, self.has_simulator):
            warnings.warn(caveat, stacklevel=5)
        watched = self._run.held_out.with_past([episode])
        with inference.looking(model, seed):
            arrays = forecasting.forecast(model, watched, start, steps, plan, band)
        note = f"By {self._which_weights(update)}. {caveat}".strip()
        return Forecast(model.observations, episode, level=level, update=update, note=note, **arrays)

    def _best_model(self) -> tuple[Model, int]:
        """With the weights that have forecast the held-out episodes best, and their update."""
        best, updates = self._run.best, self.updates
        if best is None or self.has_simulator:
            return self._model, updates
        latest: dict[str, Any] = next((row for row in reversed(self.trainer.rows) if "val/error" in row), {})
        if latest.get("update") == updates and latest["val/error"] < best.error:
            return self._model, updates
        return self._model_with(best.weights), best.update

    def _which_weights(self, update: int) -> str:
        chosen = f" of {self.updates:,}, which forecast the held-out episodes best" * bool(self._run.best)
        return f"the weights of update {update:,}{chosen}"

    def _model_with(self, weights: Mapping[str, Any]) -> Model:
        with inference.looking(self._model, 0):
            model = copy.deepcopy(self._model)
        model.load_state_dict(weights, strict=False)  # a mask's head may be younger
        return model

    # Keeping.

    @property
    def kept(self) -> list[int]:
        """The updates of which `keep_every` has kept a snapshot."""
        return sorted(self._run.kept)

    def at(self, update: int) -> Self:
        """This experiment as it was at one of the `kept` updates, to look at. It cannot be trained."""
        model = self._model_with(self._run.kept_weights(update))
        trainer = Trainer(model, None, len(self._game.names), self.trainer.collector.statistics[0])
        trainer.rows = [row for row in self.trainer.rows if row["update"] <= update]
        trainer.updates, trainer.collector.steps = int(update), trainer.rows[-1]["step"] if trainer.rows else 0
        then = type(self).__new__(type(self))
        with then._opening(self._source):
            then.trainer, then._run, then._is_snapshot = trainer, self._run.view_of(trainer), True
            ReadOnlyModel.__init__(then, model, self._game, self._visit)
        return then

    def save(self, folder: Folder | None = None, *, replay: bool = True, compact: bool = False) -> None:
        """Save to the experiment's folder, or write or update a copy in `folder`, if you like without `replay`.

        A `compact` copy also leaves out the optimiser's state, and rounds the weights to float16.
        """
        with self._lock.changing():
            target = None if folder is None else RunFolder(folder)
            self._run.save(target, replay and not compact and not self._is_snapshot, compact)

    def export(self, path: Folder, title: str | None = None, *, greedy: bool = False) -> Path:
        """Write the agent's step to an .onnx file, or the tile model's dream to an .html page that anyone can play."""
        check_names("file ending", [kind := (path := Path(path).expanduser()).suffix.lower()], (".html", ".onnx"))
        title = f"A dream of {self.title.removeprefix('Experiment on ')}" if title is None else title
        data = page.page(self, title).encode() if kind == ".html" else onnx_policy(self._model, greedy)
        return write_file(path, data)

    def close(self) -> None:
        """Stop training and close the environments. The model can still be looked at and saved."""
        if not self._is_snapshot:  # which shares them with its experiment
            self.stop()
            self._lock.closed = True
            self._closing.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _visit(source: EnvSource, trainer: Trainer, lock: loop.ExperimentLock) -> EvaluationGame:
    """Not a method: that would be a reference cycle, and a dropped experiment would keep its memory for long."""

    def interrupt_training() -> None:
        with lock.changing("The environment can be opened only once, and is in use. "):
            trainer.collector.start_afresh()

    return source.visit(lambda: trainer.collector.statistics[0] if trainer.steps else {}, interrupt_training)


Experiment.__doc__ = inspect.cleandoc(Experiment.__doc__ or "") + spell_out_keywords(Experiment.__init__)
