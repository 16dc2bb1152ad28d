import pytest

from tests.storage.fixtures import bucket, proxy, s3_server  # noqa: F401
from tests.writer.samples import make_photos


@pytest.fixture
def photos(tmp_path):
    return make_photos(tmp_path / "photos")


@pytest.fixture
def dest(tmp_path):
    return tmp_path / "shards"
