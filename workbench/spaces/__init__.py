"""Turn points of Gymnasium spaces, and multi-agent observation dicts, into vectors and back."""

# ruff: noqa: F401
from . import leaves, variable  # each registers its kinds of space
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
