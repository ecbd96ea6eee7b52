import io

import numpy as np
import pytest
from PIL import Image

from workbench.panels import pictures


def decode(png):
    return np.asarray(Image.open(io.BytesIO(png)))


@pytest.mark.parametrize("channels", [(), (1,), (3,), (4,)])
@pytest.mark.parametrize(
    ("value", "byte"), [(np.uint8(51), 51), (0.2, 51), (7.0, 255), (np.nan, 0), (True, 255), (-3, 0)]
)
def test_arrays_become_rgb(channels, value, byte):
    np.testing.assert_array_equal(decode(pictures.to_png(np.full((5, 6, *channels), value))), np.full((5, 6, 3), byte))


def test_other_shapes_are_refused():
    with pytest.raises(ValueError, match=r"got \(3, 8, 8\)"):
        pictures.to_png(np.zeros((3, 8, 8)))


@pytest.mark.parametrize("across", [False, True])
def test_a_sheet_holds_every_frame_at_the_height_asked_for(across):
    red, blue = np.full((4, 4, 3), (255, 0, 0), np.uint8), np.full((64, 32, 3), (0, 0, 255), np.uint8)
    page = decode(pictures.sheet({"real": [red, red], "dream": [blue], "none": []}, ["A title"], 16, across))
    assert (page == red[0, 0]).all(-1).sum() == 2 * 16 * 16
    assert (page == blue[0, 0]).all(-1).sum() == 16 * 8
