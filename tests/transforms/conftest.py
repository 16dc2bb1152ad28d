from tests.loader.conftest import folder, shards  # noqa: F401
