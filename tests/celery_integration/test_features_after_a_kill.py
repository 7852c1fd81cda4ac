"""The tests of `test_features.py` again, with the job's worker killed during its first call."""

import pytest

from tests.celery_integration.test_features import *  # noqa: F403
from tests.support.stack import Stack

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def stack_kind():
    return Stack, 2


@pytest.fixture
def setback_name():
    return "recovered"
