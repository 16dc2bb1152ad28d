import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def digests(action, file):
    only = ["write/generated/masks/", "load/objects/crop/shuffle", "stats/many/whole"]
    command = [
        sys.executable,
        ROOT / "tools" / "digests",
        action,
        file,
        "--data",
        file.parent,
        "--only",
        *only,
    ]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(ROOT)})


def test_a_second_run_differs_only_where_the_record_was_changed(tmp_path):
    file = tmp_path / "digests.json"
    done = digests("record", file)
    assert done.returncode == 0, done.stderr
    recorded = json.loads(file.read_bytes())
    good = ["write/generated/masks/grey", "write/generated/masks/deep", "load/objects/crop/shuffle"]
    assert len({int(recorded[name], 16) for name in [*good, "stats/many/whole"]}) == 4
    assert recorded["write/generated/masks/small"] == "raised ShardkitError"

    file.write_text(json.dumps(recorded | {good[0]: "0", "write/generated/masks/gone": "0"}))
    done = digests("compare", file)
    assert done.returncode == 1, done.stderr
    listed = [line for line in done.stdout.splitlines() if line.startswith(("write/", "load/", "stats/"))]
    assert listed == [good[0], "write/generated/masks/gone"]
