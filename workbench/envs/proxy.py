"""Stand-ins for environments whose next call is asked for ahead of time, so that it runs beside other work."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from workbench.envs.statistics import Statistics, Values
from workbench.envs.team import Team

Job = tuple[str, tuple[Any, ...], dict[str, Any]]  # a method's name and its arguments


class Answer(NamedTuple):
    """What a call gave or raised, and how it left the environment."""

    result: Any
    error: Exception | None
    statistics: Values = {}
    random: dict[str, Any] | None = None
    agents: Sequence[Any] = ()


class Served:
    """An environment that does jobs. "statistics.set" and "statistics.set_random" count as its methods."""

    def __init__(self, env: Any) -> None:
        self.env = env.env if isinstance(env, Team) else env
        self.statistics, self.is_team = Statistics(self.env), isinstance(env, Team)

    def do(self, job: Job) -> Answer:
        owner, _, method = job[0].rpartition(".")
        try:
            result = getattr(self.statistics if owner else self.env, method)(*job[1], **job[2])
        except Exception as error:
            return Answer(None, error)
        agents = list(getattr(self.env, "agents", ())) if self.is_team else ()
        return Answer(result, None, self.statistics.get(), self.statistics.get_random(), agents)


class Pool:
    """Environments by number, which do the jobs that are `asked` all at once. This one does them in this process."""

    def __init__(self, envs: Sequence[Any] = ()) -> None:
        self._served = [Served(env) for env in envs]
        self.asked: dict[int, Job] = {}
        self.begun: set[int] = set()  # those whose answer has not been taken yet
        self._answers: dict[int, Answer] = {}

    def begin(self) -> None:
        if jobs := self.asked:
            self.asked = {}
            self._send(jobs)
            self.begun |= jobs.keys()

    def answer(self, number: int) -> Answer:
        self.begin()
        self._receive()
        self.begun.remove(number)
        return self._answers.pop(number)

    def drop(self, number: int) -> None:
        self.asked.pop(number, None)
        self.begun.discard(number)

    def _send(self, jobs: dict[int, Job]) -> None:
        self._answers |= {number: self._served[number].do(job) for number, job in jobs.items()}

    def _receive(self) -> None:
        """Wait for all that has been sent."""


class Proxy:
    """One environment of a pool, which looks `like` another. A call that was asked for gives that job's answer.

    Its `statistics` are those after the latest answer that was taken, which is what a save must hold.
    """

    def __init__(self, pool: Pool, number: int, like: Any) -> None:
        self.pool, self.number, self.env, self.unwrapped = pool, number, like, like.unwrapped
        self.observation_space, self.action_space = like.observation_space, like.action_space
        self.possible_agents = getattr(like, "possible_agents", ())
        self.latest = Answer(None, None, Statistics(like).get())
        self.statistics = _ProxyStatistics(self)

    @property
    def agents(self) -> Sequence[Any]:
        return self.latest.agents

    def ask(self, method: str, *arguments: Any, **keywords: Any) -> None:
        if self.number not in self.pool.begun:
            self.pool.asked[self.number] = method, arguments, keywords

    def call(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        self.ask(method, *arguments, **keywords)
        if (answer := self.pool.answer(self.number)).error is not None:
            raise answer.error
        self.latest = answer
        return answer.result

    def reset(self, seed: int | None = None) -> Any:
        return self.call("reset", seed=seed)

    def step(self, action: Any) -> Any:
        return self.call("step", action)

    def close(self) -> None:
        """Whoever made the pool closes it."""


class _ProxyStatistics(Statistics):
    def __init__(self, proxy: Proxy) -> None:
        self._proxy = weakref.proxy(proxy)

    def get(self) -> Values:
        return self._proxy.latest.statistics

    def set(self, values: Values) -> None:
        if values:
            self._proxy.call("statistics.set", values)

    def get_random(self) -> dict[str, Any] | None:
        return self._proxy.latest.random

    def set_random(self, state: dict[str, Any]) -> None:
        self._proxy.call("statistics.set_random", state)


def proxies(pool: Pool, likes: Sequence[Any]) -> list[Any]:
    """One for each of the pool's environments, and within a `Team` for a team's."""
    return [
        Team(Proxy(pool, number, like.env)) if isinstance(like, Team) else Proxy(pool, number, like)
        for number, like in enumerate(likes)
    ]


def statistics_of(env: Any) -> Statistics:
    env = env.env if isinstance(env, Team) else env
    return env.statistics if isinstance(env, Proxy) else Statistics(env)
