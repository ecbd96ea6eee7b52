"""The notebook workbench for world models. The widgets are in `workbench.panels`, which alone needs Jupyter."""

from workbench.data.episode import Episode
from workbench.data.readers import read_episodes
from workbench.envs import AtariWrapper, GymEnvironmentAdapter, make_env
from workbench.experiment import Experiment
from workbench.models.base import Model
from workbench.models.catalog import DreamerV3Catalog
from workbench.spaces import (
    CENTRAL_STATE_FEATURE_RANKS,
    CENTRAL_STATE_KEYS,
    POLICY_OBS_FEATURE_RANKS,
    POLICY_OBS_KEYS,
    DictLayout,
    flat_leaves,
    flat_obs_dim,
    flat_obs_space,
    flat_state_space,
    flatdim,
    flatten,
    flatten_obs_dict,
    flatten_space,
    flatten_state_dict,
    unflatten,
)
from workbench.studies.study import compare
from workbench.studies.sweeps import sweep
from workbench.views.reporting import report

__all__ = [
    "AtariWrapper",
    "CENTRAL_STATE_FEATURE_RANKS",
    "CENTRAL_STATE_KEYS",
    "DictLayout",
    "DreamerV3Catalog",
    "Episode",
    "Experiment",
    "GymEnvironmentAdapter",
    "Model",
    "POLICY_OBS_FEATURE_RANKS",
    "POLICY_OBS_KEYS",
    "compare",
    "flat_leaves",
    "flat_obs_dim",
    "flat_obs_space",
    "flat_state_space",
    "flatdim",
    "flatten",
    "flatten_obs_dict",
    "flatten_space",
    "flatten_state_dict",
    "make_env",
    "read_episodes",
    "report",
    "sweep",
    "unflatten",
]
