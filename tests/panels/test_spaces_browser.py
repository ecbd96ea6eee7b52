import pytest
from playwright.sync_api import expect


@pytest.mark.slow
def test_the_spaces_notebook_in_jupyterlab(lab):
    page = lab.open("02_spaces.ipynb")
    expect(page.locator(".jp-RenderedImage img:visible")).to_have_count(3)  # As saved, before anything has run.
    lab.run_all()
    expect(page.locator(".wb-panel")).to_have_count(3)
    environment, own, dicts = page.locator(".wb-panel").all()

    lab.pick("taxxi")
    expect(environment.locator(".wb-error")).to_contain_text("Taxi")
    lab.pick("Blackjack-v1")  # which it is on already
    expect(environment.locator(".wb-error")).to_have_count(0)
    lab.pick("cartpole")
    expect(environment).to_contain_text("shape (4,), float32")
    environment.get_by_role("button", name="Actions").click()
    expect(environment.locator(".wb-cell")).to_have_count(2)

    mode, one_hot = own.get_by_role("textbox").last, own.locator(".wb-cell[title*=mode]")
    for typed, cells in [("1", "100"), ("3", "001"), ("4", "001")]:
        mode.fill(typed)
        mode.press("Enter")
        expect(one_hot).to_have_text(list(cells))
    expect(own.locator(".wb-error")).to_contain_text("['mode']: expected a value from 1 to 3, got 4")
    expect(mode).to_have_value("3")

    dicts.locator(".noUi-handle").first.press("ArrowRight")
    expect(dicts).to_contain_text("shape (20,), float32")
    dicts.get_by_role("button", name="Central state").click()
    expect(dicts).to_contain_text("wb.flatten_state_dict(value)")
