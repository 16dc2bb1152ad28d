import pytest

from tests.loader.conftest import folder, shards  # noqa: F401


@pytest.fixture(autouse=True)
def torch_as_in_a_worker(one_thread):
    """It is quicker too: on images this small, torch's threads mostly wait for each other."""
