import threading

import nbclient
import nbformat
import pytest

from tests.panels.widgets import wait_for
from workbench.panels.base import Panel, note
from workbench.panels.session import Worker


def test_a_callbacks_error_shows_escaped_until_the_next_callback():
    panel = Panel()
    panel.attempt(int, "<b>")
    assert (
        "<summary>invalid literal" in panel.error.value
        and "&lt;b&gt;" in panel.error.value
        and "<b>" not in panel.error.value
    )
    panel.attempt(int, "1")
    assert panel.error.value == ""
    assert "<b>" not in note("<b>").value


def test_an_interrupted_result_is_hidden_until_the_next_one():
    panel, result = Panel(), note("earlier")
    with pytest.raises(KeyboardInterrupt), panel.replacing(result):
        raise KeyboardInterrupt
    assert "interrupted" in panel.error.value and result._dom_classes == ("wb-failed",)
    with panel.replacing(result):
        assert "wb-waiting" in result._dom_classes
    assert panel.failure is None and result._dom_classes == ()


def test_advice_to_install_a_package_reaches_the_kernels_python():
    panel = Panel()
    panel.show_error(ImportError("Run: pip install crafter, or python -m pip install crafter"))
    assert "<summary>Run: %pip install crafter, or python -m pip install" in panel.error.value


def test_a_double_click_on_start_runs_one_thread_and_close_waits_for_it():
    threads = []

    def work():
        threads.append(threading.current_thread())
        worker.stopping.wait()

    panel, worker = Panel(), Worker(work)
    start, stop = panel.start_and_stop(worker, "Start", "Stop").children
    start.click()
    start.click()
    assert worker.running and start.disabled and not stop.disabled
    stop.click()
    wait_for(worker)
    threads[0].join()
    assert not worker.running and stop.disabled and not start.disabled

    start.click()
    panel.close()
    assert len(threads) == 2 and not any(thread.is_alive() for thread in threads) and not worker.running


def test_a_threads_error_shows_and_start_comes_back():
    panel, worker = Panel(), Worker(lambda: 1 / 0)
    start, _ = panel.start_and_stop(worker, "Start", "Stop").children
    start.click()
    panel.stop()
    assert "ZeroDivisionError" in panel.error.value and not start.disabled


@pytest.mark.slow
def test_in_a_kernel_a_rerun_replaces_the_panel_and_snapshots_keep_up():
    make = "picker = EnvironmentPicker('cartpole')\npicker"
    sources = [
        "from workbench.panels.picker import EnvironmentPicker",
        make,
        "first, heard = picker, []\nfirst.on_change(heard.append)\nother = EnvironmentPicker('acrobot')",
        make,
        "picker.value = 'pendulum'\nprint(first.closed, picker.closed, other.closed, first.value, heard[-1])",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in sources])
    nbclient.execute(notebook, timeout=300)
    assert notebook.cells[-1].outputs[0].text == "True False False Pendulum-v1 Pendulum-v1\n"
    before, after = (notebook.cells[index].outputs[-1].data["image/png"] for index in (1, 3))
    assert before != after


@pytest.mark.slow
def test_in_a_kernel_a_viewer_follows_the_training_cell_when_that_is_run_again(tmp_path):
    make = "training = panels.TrainingPanel(picker, folder=None, size='nano')"
    sources = [
        "from workbench import panels\npicker = panels.EnvironmentPicker('cartpole')",
        make,
        "first, exp, viewer = training, training.experiment, panels.ReconstructionViewer(training, steps=5)",
        make,
        "first.start()\nprint(first.closed, first.session.running, training.experiment is exp)",
        "picker.value = 'pendulum'\nprint(len(viewer.view.traces), first.experiment is training.experiment)",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in sources])
    nbclient.execute(notebook, cwd=tmp_path, timeout=300)
    assert [cell.outputs[0].text for cell in notebook.cells[-2:]] == ["True False True\n", "3 True\n"]
