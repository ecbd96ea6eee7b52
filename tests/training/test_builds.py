"""Which build of PyTorch a GPU needs. A script stands in for nvidia-smi."""

import pytest
import torch

from workbench.training.devices import choose_device

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
CUDA_12 = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def set_up(cuda, available, card, driver):
        answers = f"case $2 in *driver*) echo {driver}.54.03;; *) echo {card[0]}.{card[1]};; esac"
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{answers}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: available)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: card)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: CUDA_13 if cuda == "13.0" else CUDA_12)

    return set_up


@pytest.mark.parametrize(
    "facts, message",
    [
        ((None, False, (8, 6), 580), "without CUDA.*cu130"),
        ((None, False, (6, 1), 580), "without CUDA.*cu126"),
        (("13.0", True, (6, 1), 580), "no kernels.*6.1.*cu126"),
        (("12.6", True, (12, 0), 580), "no kernels.*12.0.*cu130"),
        (("13.0", False, (8, 6), 535), "535, is too old.*cu126"),
        (("13.0", False, (12, 0), 575), "too old.*cu129"),
        (("12.6", False, (7, 5), 470), "update the driver to 525"),
        (("12.6", True, (3, 7), 535), "No current build"),
    ],
)
def test_a_gpu_that_cannot_be_used_is_reported_with_the_build_that_works(machine, facts, message):
    machine(*facts)
    with pytest.warns(UserWarning, match=message):
        assert choose_device("auto").type == "cpu"
    with pytest.raises(ValueError, match=message):
        choose_device("cuda")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("available, card", [(True, (8, 9)), (True, (13, 0)), (False, (8, 9))])
def test_a_gpu_that_fits_is_used_and_one_that_is_hidden_is_left(machine, available, card):
    machine("13.0", available, card, 580)
    assert choose_device("auto").type == ("cuda" if available else "cpu")
