"""The tests of `test_features.py` again, with the job's worker killed during its first call."""

import pytest

from tests.celery_integration.test_features import *  # noqa: F403

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def lease():
    return 2


@pytest.fixture
def setback_name():
    return "recovered"
