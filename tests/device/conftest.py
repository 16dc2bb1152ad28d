from tests.device.backends import device  # noqa: F401
