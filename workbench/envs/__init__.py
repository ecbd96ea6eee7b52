"""Environments: making them by name, Atari preprocessing, and the multi-agent adapter."""

from workbench.envs.adapter import GymEnvironmentAdapter
from workbench.envs.atari import AtariWrapper
from workbench.envs.make import make_env
from workbench.envs.names import resolve_name

__all__ = ["AtariWrapper", "GymEnvironmentAdapter", "make_env", "resolve_name"]
