import shutil

import pytest

from tests.released.project import SUBJECTS_DIRECTORY


@pytest.fixture
def project(pytester):
    """A user's project that holds the modules of `subjects/`."""
    ignore = shutil.ignore_patterns("__*")
    shutil.copytree(SUBJECTS_DIRECTORY, pytester.path, ignore=ignore, dirs_exist_ok=True)
    pytester.makeini("[pytest]")
    return pytester
