from tests.storage.fixtures import bucket, proxy, s3_server  # noqa: F401
