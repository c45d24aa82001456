import pytest

from data_support import Workspace
from trainer_support import Project


@pytest.fixture
def project(tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path, capfd)


@pytest.fixture
def work(tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Workspace(tmp_path, capfd)
