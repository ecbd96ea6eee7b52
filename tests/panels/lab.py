"""Real JupyterLab in a real browser."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

import nbformat
from playwright.sync_api import expect

ROOT = Path(__file__).parents[2]
PATIENCE = 120  # Seconds for any one thing to happen.
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-pings"]
SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "apputils-extension/themes": {"adaptive-theme": True},  # Follows page.emulate_media(color_scheme=...).
    "notebook-extension/tracker": {"windowingMode": "none"},  # Cells out of view stay in the page.
}


class Lab:
    """One JupyterLab server and one Playwright `page`. `folder` holds a copy of the notebooks."""

    def __init__(self, page, folder, url, token):
        self.page, self.folder, self._url, self._token = page, folder, url, token

    def open(self, name, cells=None):
        """Open a notebook and wait for its kernel. With `cells`, a list of sources, write that notebook first."""
        if cells is not None:
            notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in cells])
            notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
            nbformat.write(notebook, self.folder / name)
        self.page.goto(f"{self._url}lab/tree/{name}?token={self._token}&reset")
        self.wait_until_idle()
        self.command("application:toggle-left-area")
        return self.page

    def command(self, name):
        """Run a JupyterLab command, such as `docmanager:save`, to its end."""
        self.page.evaluate("async name => { await window.jupyterapp.commands.execute(name) }", name)

    def wait_until_idle(self):
        kernel = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
        self.page.wait_for_function(f"{kernel}?.status === 'idle' && {kernel}.connectionStatus === 'connected'")

    def cell(self, index):
        """The locator of a code cell; Markdown cells are not counted."""
        return self.page.locator(".jp-Notebook .jp-CodeCell").nth(index)

    def run_cell(self, index, wait=True):
        self.cell(index).locator(".jp-InputPrompt").click()
        if wait:
            self.command("notebook:run-cell")
            self._check_for_tracebacks()
        else:
            self.page.keyboard.press("Control+Enter")

    def run_all(self):
        self.command("notebook:run-all-cells")
        self._check_for_tracebacks()

    def pick(self, text, within=None):
        """Type into the first environment name box and press Enter."""
        box = (within or self.page).locator(".wb-panel input[list]").first
        box.fill(text)
        box.press("Enter")
        return box

    def _check_for_tracebacks(self):
        errors = self.page.locator(
            '[data-mime-type="application/vnd.jupyter.error"], .jp-RenderedText:has(.ansi-red-fg)'
        )
        assert errors.all_inner_texts() == []


def chromium_path():
    return os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")


def launch(playwright):
    expect.set_options(timeout=PATIENCE * 1000)
    return playwright.chromium.launch(executable_path=chromium_path(), args=OFFLINE)


@contextlib.contextmanager
def serve(browser, tmp_path):
    folder = shutil.copytree(
        ROOT / "notebooks", tmp_path / "notebooks", ignore=shutil.ignore_patterns("runs", "exports", ".*")
    )
    names = ["JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"]
    private = {
        name: tmp_path / name.lower() for name in [*names, "JUPYTERLAB_SETTINGS_DIR", "JUPYTERLAB_WORKSPACES_DIR"]
    }
    kernel = {"argv": [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"], "language": "python"}
    _write(private["JUPYTER_DATA_DIR"] / "kernels/python3/kernel.json", {**kernel, "display_name": "Python 3"})
    for plugin, settings in SETTINGS.items():
        _write(private["JUPYTERLAB_SETTINGS_DIR"] / f"@jupyterlab/{plugin}.jupyterlab-settings", settings)

    token, log = secrets.token_hex(16), tmp_path / "jupyterlab.log"
    environment = {**os.environ, **{name: str(path) for name, path in private.items()}}
    environment |= {"JUPYTER_TOKEN": token, "JUPYTER_PREFER_ENV_PATH": "0"}
    environment.pop("PYTEST_CURRENT_TEST", None)  # With it, the kernel hides what C libraries print.
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", "--expose-app-in-browser"]
    command = [sys.executable, "-m", "jupyterlab", *options, "--LabApp.extension_manager=readonly"]
    with log.open("w") as output:
        server = subprocess.Popen(command, cwd=folder, env=environment, stdout=output, stderr=output)
    try:
        url = _wait_for_url(server, private["JUPYTER_RUNTIME_DIR"], log)
        page = browser.new_page(viewport={"width": 1280, "height": 900})
        page.set_default_timeout(PATIENCE * 1000)
        yield Lab(page, folder, url, token)
        page.close()
    finally:
        server.terminate()
        try:
            server.wait(30)
        except subprocess.TimeoutExpired:
            server.kill()


def _write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def _wait_for_url(server, runtime, log):
    deadline = time.monotonic() + PATIENCE
    while server.poll() is None and time.monotonic() < deadline:
        if "Control-C" in log.read_text():  # The last line of the start-up banner.
            with contextlib.suppress(StopIteration, json.JSONDecodeError):  # The file may still be on its way.
                return json.loads(next(runtime.glob("jpserver-*.json")).read_text())["url"]
        time.sleep(0.2)
    raise RuntimeError(f"JupyterLab did not start:\n{log.read_text()}")
