import multiprocessing
import os
import sys
from pathlib import Path

import pytest

from tests.extension import either_build, portable_build  # noqa: F401
from tests.storage.fixtures import bucket, clock, index_cache, proxy, s3_server, short_clock  # noqa: F401
from tests.writer.samples import make_photos

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Otherwise it asks a server for its newest version.

SHARED = Path(os.environ.get("SHARDKIT_TEST_DATA") or Path(__file__).parents[2] / "shared" / "data")


@pytest.fixture(scope="session")
def shared():
    """The folder of real images and annotations."""
    if not SHARED.is_dir():
        if os.environ.get("SHARDKIT_REQUIRE_ALL"):
            pytest.fail(f"the real test data is required, and {SHARED} does not exist")
        pytest.skip("no real test data: put it in ../shared/data, or set SHARDKIT_TEST_DATA")
    return SHARED


@pytest.fixture(autouse=True)
def same_drawn_seeds():
    """A loader with no seed draws one from torch, and a test must do the same each time."""
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


@pytest.fixture
def photos(tmp_path):
    return make_photos(tmp_path / "photos")


@pytest.fixture
def dest(tmp_path):
    return tmp_path / "shards"


@pytest.fixture
def one_thread():
    """torch as a worker runs it. With more threads it splits its sums, and rounds them another way."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def start_method():
    """Call it to set multiprocessing's start method for this test."""
    before = multiprocessing.get_start_method(allow_none=True)

    def choose(method):
        if method not in multiprocessing.get_all_start_methods():
            pytest.skip(f"this platform has no {method}")
        multiprocessing.set_start_method(method, force=True)

    yield choose
    multiprocessing.set_start_method(before, force=True)


@pytest.fixture
def forking(start_method):
    start_method("fork")


@pytest.fixture
def spawning(start_method):
    start_method("spawn")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")
