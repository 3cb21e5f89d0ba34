import shutil

import pytest


@pytest.fixture
def directory(model_directory, tmp_path):
    """A copy of the session's model directory, which the test may modify."""
    return shutil.copytree(model_directory, tmp_path / "model")
