import io
import re

import ipywidgets as widgets
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Graph, OneOf, Sequence, Text, Tuple
from PIL import Image

import workbench as wb
from tests.panels.widgets import find, text
from workbench.panels.spaces import ObservationDictExplorer, SpaceExplorer

PAIR = Box(0, 1, (2,))


@pytest.fixture
def opened():
    panels = []
    yield lambda panel: panels.append(panel) or panel
    for panel in panels:
        panel.close()


def test_editing_a_leaf_changes_only_its_slice(opened):
    panel = opened(SpaceExplorer(Dict(arm=Tuple([PAIR, Discrete(3)]))))
    before = panel.flat.copy()
    find(panel, widgets.Text)[0].value = "[0.25, 7]"
    assert panel.flat.tolist() == [0.25, 7, *before[2:]]
    assert "<code>[0.25, 7]</code>" in text(panel)
    find(panel, widgets.Button)[0].click()
    assert panel.value in panel.space
    np.testing.assert_array_equal(panel.flat, wb.flatten(panel.space, panel.value))


def test_a_float32_shows_as_typed_in_a_float64_vector(opened):
    panel = opened(SpaceExplorer(Tuple([PAIR, Discrete(3)])))
    find(panel, widgets.Text)[0].value = "[0.1, 1]"
    assert panel.flat.dtype == np.float64 and ">0.1</span>" in text(panel) and "0.1000" not in text(panel)


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("3", "from 0 to 2"),
        ("[0, 1]", "batch"),
        ("<b>", "&lt;b&gt;"),
        ("", "Python value"),
        ("print(1)", "Python value"),
    ],
)
def test_a_bad_edit_is_explained_and_undone(opened, typed, message):
    panel = opened(SpaceExplorer(Dict(mode=Discrete(3))))
    (box,) = find(panel, widgets.Text)
    shown, flat = box.value, panel.flat.tolist()
    box.value = typed
    assert message in panel.error.value and "mode" in panel.error.value
    assert (box.value, panel.flat.tolist()) == (shown, flat)


def test_a_value_keeps_its_digits_and_is_marked_outside_its_box(opened):
    panel = opened(SpaceExplorer(Dict(pair=PAIR, wide=Box(0, 1, (), np.float64))))
    pair, wide = find(panel, widgets.Text)
    pair.value, wide.value = "[0.123456, 1]", "0.1234567890123"
    assert (pair.value, wide.value) == ("[0.123456, 1]", "0.1234567890123") and "outside" not in text(panel)
    pair.value = "[0.123456, 1.001]"
    assert text(panel).count("outside") == 1 and "<code>[0.123456, 1.001]</code>" in text(panel)
    assert "outside the space" in panel.stage.view.text[0]  # which the saved notebook keeps


@pytest.mark.parametrize("typed", ["[1e999, 0]", "[0, -1e39]", f"[0, {10**400}]"], ids=["inf", "float32", "integer"])
def test_a_number_that_the_space_cannot_hold_is_refused(opened, typed):
    panel = opened(SpaceExplorer(PAIR))
    (box,) = find(panel, widgets.Text)
    shown, box.value = box.value, typed
    assert "ValueError" in panel.error.value and box.value == shown and not box.disabled


def test_picking_an_environment_and_its_actions(opened):
    panel = opened(SpaceExplorer("cartpole"))
    assert panel.flat.shape == (4,)
    find(panel, widgets.ToggleButtons)[0].value = "Actions"
    find(panel, widgets.Combobox)[0].value = "taxi"
    assert panel.space == Discrete(6)
    find(panel, widgets.Combobox)[0].value = "taxxi"
    assert "Taxi" in panel.error.value and panel.space == Discrete(6)


@pytest.mark.parametrize(
    "space",
    [
        Dict(),
        Box(0, 1, ()),
        Box(0, 255, (210, 160, 3), np.uint8),
        Tuple([Discrete(2)] * 500),
        Dict({"<img src=x>": Text(9, min_length=9, charset="<>"), "either": OneOf([PAIR, Discrete(2)])}),
        Dict(plain=Tuple([PAIR, Discrete(2)]), items=Sequence(PAIR), graph=Graph(PAIR, Discrete(2))),
    ],
)
def test_any_space_is_shown_small_and_escaped(opened, space):
    panel = opened(SpaceExplorer(space))
    assert len(text(panel)) < 50_000
    assert "<img" not in text(panel) and "<<" not in text(panel)
    assert Image.open(io.BytesIO(panel.snapshot())).height < 3000


def test_the_one_of_a_long_one_hot_stays_in_view(opened):
    panel = opened(SpaceExplorer(Discrete(500)))
    find(panel, widgets.Text)[0].value = "400"
    assert re.findall(r'title="">(.*?)<', text(panel)) == ["0 ×400", "1", "0 ×99"]


def test_the_users_space_keeps_its_random_state(opened):
    space, twin = Box(0, 1, (2,), seed=5), Box(0, 1, (2,), seed=5)
    opened(SpaceExplorer(space)).sample()
    assert space.sample().tolist() == twin.sample().tolist()


def test_sliders_resize_the_dicts(opened):
    panel = opened(ObservationDictExplorer(tasks=2, agents=3))
    assert len(panel.flat) == 4 + 6 + 4 + 3 and "left out" in text(panel)
    tasks, agents = find(panel, widgets.IntSlider)
    tasks.value, agents.value, find(panel, widgets.Checkbox)[0].value = 5, 1, False
    assert len(panel.flat) == wb.flat_obs_dim(panel.space) == 4 + 15
    find(panel, widgets.ToggleButtons)[0].value = "Central state"
    np.testing.assert_array_equal(panel.flat, wb.flatten_state_dict(panel.value))
    assert len(panel.flat) == 2 + 15 + 2 + 2 and panel.error.value == ""
