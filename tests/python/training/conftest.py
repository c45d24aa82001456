import pytest
import torch

from data_support import Workspace
from trainer_support import Project


@pytest.fixture
def project(tmp_path, capfd, monkeypatch, device):
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path, capfd, device)


@pytest.fixture
def work(tmp_path, capfd, monkeypatch, device):
    monkeypatch.chdir(tmp_path)
    return Workspace(tmp_path, capfd, device)


@pytest.fixture
def a_device_for_each_rank(device):
    if device.type == "cuda" and torch.cuda.device_count() < 3:
        pytest.skip("needs three GPUs")
