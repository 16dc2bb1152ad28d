"""A key of `storage_options` reaches the places that take it, and one that reaches none gets a warning."""

import warnings

import pytest

import shardkit as sk
from tests.shards.tars import write
from tools.servers.web_server import WebServer, files


def test_a_key_is_warned_of_only_if_no_place_of_the_call_uses_it(tmp_path, photos, s3_server, bucket):
    def warned(call, *args, **options):
        with warnings.catch_warnings(record=True, action="always") as caught:
            call(*args, storage_options=options)
        messages = [str(warning.message) for warning in caught if "storage_options" in str(warning.message)]
        assert "hidden" not in str(messages)
        return [name for name in options if repr(name) in "".join(messages)]

    local, stored = (
        write(tmp_path / "a"),
        s3_server.upload(write(tmp_path / "b", range(40, 50)), f"{bucket}/b"),
    )
    both = {"region": "us-east-1", "headers": {"X-Key": "hidden"}, "retry_seconds": 5}
    with WebServer(files(local)) as web:
        assert warned(sk.Dataset, local, **both) == list(both)
        assert warned(sk.Dataset, stored, **both) == ["headers"]
        assert warned(sk.WebLoader, web.endpoint, **both, token="hidden") == ["region", "token"]
        assert warned(sk.Dataset, [stored, web.endpoint], **both) == []
        assert warned(sk.write, web.endpoint, f"{bucket}/c", **both) == []
        assert warned(sk.write, local, f"{bucket}/d", **both) == ["headers"]
        assert warned(sk.write, photos, tmp_path / "e", **both) == list(both)


@pytest.mark.parametrize("options", ["anonymous", {1: 2}])
def test_options_that_are_no_dict_of_names_are_refused(tmp_path, options):
    with pytest.raises(ValueError, match="storage_options"):
        sk.Dataset(write(tmp_path / "a"), storage_options=options)
