from tests.storage.fixtures import bucket, index_cache, proxy, s3_server  # noqa: F401
