"""The dream notebook, as a user takes it."""

import re

import nbformat
import pytest
from PIL import Image
from playwright.sync_api import expect

PLAY, DREAM, CHECK, LATENTS, CELLS, EDITED = 1, 2, 3, 4, 5, 6
STATE = """
import threading
games = globals().get("games", set()) | {game}
threads = sum(thread.name == "workbench-panel" for thread in threading.enumerate())
print("threads", threads, "open", sum(not g.play.closed for g in games))
print("actions", sorted({int(action) for episode in game.episodes for action in episode.actions}))
"""
MORE = [
    STATE,
    "exp = wb.Experiment.load('pong', replay=False)\npanels.LatentsPanel(exp, steps=60)",
    "board = panels.CellsPanel(exp, steps=40)\nboard",
    """
edited, in_code = board.edited.observations, board.view.edit(0, [(4, 7)], [((0, 2), (3, 1))], 40).observations
unedited = board.view.edit(0, steps=40).observations
print("as in code:", (edited == in_code).all(), "unedited:", (edited == unedited).all())
""",
]


@pytest.mark.slow
def test_keyboard_play_branching_latents_and_cells(lab):
    path = lab.folder / "05_dream.ipynb"
    notebook = nbformat.read(path, 4)
    del notebook.cells[6:]  # training, which the notebook's other test runs
    notebook.cells += map(nbformat.v4.new_code_cell, MORE)
    nbformat.write(notebook, path)
    page = lab.open(path.name)
    lab.run_all()
    play, dream, latents, keys = lab.cell(PLAY), lab.cell(DREAM), lab.cell(LATENTS), page.keyboard
    screen, caption = play.locator(".wb-screen"), play.locator(".wb-caption")

    def picture():
        return screen.locator("img").first.get_attribute("src")

    # Keys reach the game, and not JupyterLab, where `a` would insert a cell.
    expect(screen.locator("img")).to_have_count(3)
    cells, first = page.locator(".jp-Cell").count(), picture()
    screen.click()
    for key, action in ("ArrowUp", "RIGHT"), ("ArrowDown", "LEFT"):
        keys.down(key)
        expect(caption).to_have_text(re.compile(f"action {action}$"))
        keys.up(key)
        expect(caption).to_contain_text("action NOOP")
    keys.press("a")
    expect(caption).to_have_text(re.compile(r"Step ([3-9]\d|\d{3,}) "))  # further than it may run with no receipt
    assert picture() != first and page.locator(".jp-Cell").count() == cells

    # Pause, re-sync, and single steps by button and by the agent.
    keys.press("Enter")
    keys.press("r")
    expect(caption).to_contain_text("in sync")
    play.get_by_role("button", name="FIRE", exact=True).click()
    play.get_by_role("button", name="Step").click()
    expect(caption).to_have_text(re.compile("dreaming for 1 .* action FIRE"))
    lab.run_cell(CHECK)
    expect(lab.cell(CHECK)).to_contain_text("threads 0 open 1 actions [0, 1, 2, 3]")
    play.get_by_role("button", name="Play").click()
    expect(screen).to_be_focused()
    keys.press("p")
    expect(play.get_by_label("Player")).to_have_value("the agent")

    # The game keeps the keyboard after a click on a control. In JupyterLab, `r` would make the cell raw.
    play.get_by_role("button", name="New game").click()
    expect(screen).to_be_focused()
    keys.press("r")
    play.get_by_label("Speed").click()
    play.get_by_label("Speed").select_option(label="10 a second")
    expect(screen).to_be_focused()
    assert not page.locator(".jp-RawCell").count()

    # Running the cell again, in mid-game, leaves one environment and no thread.
    lab.run_cell(PLAY)
    expect(caption).to_contain_text("Step 0 ")
    lab.run_cell(CHECK)
    expect(lab.cell(CHECK)).to_contain_text("threads 0 open 1 actions []")

    # Branch elsewhere, edit the actions, and export.
    dream.get_by_role("slider").first.press("Home")
    expect(dream.locator(".wb-strip tr").nth(1).locator("td").first).to_have_text("0")
    actions = dream.locator(".wb-panel").get_by_role("textbox", name="action")
    actions.fill("RIHGT")
    actions.press("Enter")
    expect(dream.locator(".wb-error")).to_contain_text("Did you mean 'RIGHT'?")
    actions.fill("RIGHT*7 LEFT")
    actions.press("Enter")
    expect(dream.locator(".wb-strip")).to_contain_text("Difference")
    dream.get_by_role("button", name="Export GIF").click()
    expect(dream).to_contain_text("Saved exports")
    with Image.open(lab.folder / "exports" / "dream-1.gif") as gif:
        assert gif.n_frames == 16

    # Jump to a surprise, and scrub on from there.
    jump = latents.get_by_role("button", name=re.compile(r"Step \d+")).first
    step = int(jump.inner_text().split()[1])
    jump.click()
    expect(latents).to_contain_text(f"Step {step}: surprise")
    latents.get_by_role("slider").first.press("ArrowLeft")
    expect(latents).to_contain_text(f"Step {step - 1}: surprise")
    latents.get_by_role("slider").last.press("ArrowRight")
    expect(latents).to_contain_text("in class 1;")

    # Erase one cell and copy another, by clicks on the picture.
    board = lab.cell(CELLS)
    board.get_by_role("slider").first.press("Home")
    expect(board).to_contain_text("Step 0: surprise")

    def click(row, column):
        board.locator(".wb-board").click(position={"x": 32 * column + 16, "y": 32 * row + 16})

    click(4, 7)
    board.get_by_role("button", name="Copy").click()
    expect(board).to_contain_text("Click the cell to copy")
    click(0, 2)
    expect(board).to_contain_text("Click where to put it")
    click(3, 1)
    expect(board).to_contain_text("Click the cell to copy")
    lab.run_cell(EDITED)
    expect(lab.cell(EDITED)).to_contain_text("as in code: True unedited: False")
    board.get_by_role("button", name="Undo edits").click()
    lab.run_cell(EDITED)
    expect(lab.cell(EDITED)).to_contain_text("as in code: False unedited: True")
    assert page.locator(".wb-error").count() == 0
