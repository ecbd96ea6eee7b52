import nbformat
import pytest
from playwright.sync_api import expect

THREADS = "import threading; print('players:', sum(t.name == 'workbench-panel' for t in threading.enumerate()))"


@pytest.mark.slow
def test_the_atari_notebook_in_jupyterlab(lab):
    path = lab.folder / "03_atari.ipynb"
    notebook = nbformat.read(path, 4)
    notebook.cells += [nbformat.v4.new_code_cell(THREADS), nbformat.v4.new_code_cell("import time; time.sleep(600)")]
    nbformat.write(notebook, path)
    explorer, threads, sleep = 1, 4, 5

    page = lab.open(path.name)
    for cell in range(threads):
        lab.run_cell(cell)
    panel, snapshot = page.locator(".wb-panel"), lab.cell(explorer).locator(".jp-RenderedImage img")
    play, pause = (panel.get_by_role("button", name=name) for name in ("Play", "Pause"))
    expect(panel).to_be_visible()
    expect(snapshot).to_be_hidden()
    expect(page.locator('[data-mime-type="application/vnd.jupyter.stderr"]')).to_have_count(0)

    # Change the game and an option while it plays.
    first_snapshot = snapshot.get_attribute("src")
    play.click()
    expect(lab.pick("asteroids")).to_have_value("ALE/Asteroids-v5")
    panel.get_by_label("grayscale_obs").uncheck()
    expect(panel.locator(".wb-code")).to_have_text(
        'env = wb.make_env("ALE/Asteroids-v5", screen_size=84, clip_reward=True)'
    )
    expect(panel).to_contain_text("84×84×3 uint8")
    picture = panel.locator("img").last
    expect(picture).not_to_have_attribute("src", picture.get_attribute("src"))
    expect(snapshot).not_to_have_attribute("src", first_snapshot)
    expect(lab.pick("asteriods")).to_have_value("ALE/Asteroids-v5")
    expect(panel.locator(".wb-error")).to_contain_text("Did you mean ALE/Asteroids-v5")

    # Pause does not wait for a running cell, and an interrupt reaches the player.
    lab.run_cell(sleep, wait=False)
    expect(lab.cell(sleep).locator(".jp-InputPrompt")).to_have_text("[*]:")
    pause.click()
    expect(play).to_be_enabled()
    lab.command("kernelmenu:interrupt")
    expect(lab.cell(sleep)).to_contain_text("KeyboardInterrupt")
    play.click()
    expect(pause).to_be_enabled()
    lab.cell(sleep).get_by_role("textbox").fill("raise KeyboardInterrupt")
    lab.run_cell(sleep, wait=False)
    expect(play).to_be_enabled()
    lab.command("notebook:clear-cell-output")

    # Running the cell again ends the earlier player.
    play.click()
    expect(pause).to_be_enabled()
    lab.run_cell(threads)
    expect(lab.cell(threads)).to_contain_text("players: 1")
    lab.run_cell(explorer)
    lab.run_cell(threads)
    expect(lab.cell(threads)).to_contain_text("players: 0")

    # Reopened with a new kernel, the notebook shows the snapshot alone.
    lab.command("docmanager:save")
    page.evaluate("() => window.jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    lab.open(path.name)
    expect(snapshot).to_be_visible()
    expect(page.get_by_text("model not found")).to_be_hidden()
    expect(panel).to_have_count(0)
