"""Turn points of Gymnasium spaces, and multi-agent observation dicts, into vectors and back."""

from . import boxes, one_hot, one_of, ragged, text  # noqa: F401  (each registers its kind of space)
from .dict_layout import (
    CENTRAL_STATE_FEATURE_RANKS,
    CENTRAL_STATE_KEYS,
    POLICY_OBS_FEATURE_RANKS,
    POLICY_OBS_KEYS,
    DictLayout,
    flat_obs_dim,
    flat_obs_space,
    flat_state_space,
    flatten_obs_dict,
    flatten_state_dict,
)
from .dispatch import flatdim, flatten, flatten_space, unflatten
from .nested import flat_leaves

__all__ = [
    "CENTRAL_STATE_FEATURE_RANKS",
    "CENTRAL_STATE_KEYS",
    "POLICY_OBS_FEATURE_RANKS",
    "POLICY_OBS_KEYS",
    "DictLayout",
    "flat_leaves",
    "flat_obs_dim",
    "flat_obs_space",
    "flat_state_space",
    "flatdim",
    "flatten",
    "flatten_obs_dict",
    "flatten_space",
    "flatten_state_dict",
    "unflatten",
]
