import pytest

from trainer_support import Project


@pytest.fixture
def project(tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path, capfd)
