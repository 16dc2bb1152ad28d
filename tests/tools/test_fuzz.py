import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_a_short_seeded_pass_finds_nothing_and_reaches_both_outcomes():
    command = [sys.executable, "-m", "tools.fuzz", "--cases", "300"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    counts = re.findall(r"(\w+) +(\d+) accepted +(\d+) refused", done.stdout)
    assert {"tar_scan", "tar_index", "record", "dataset"} <= {name for name, *_ in counts}
    assert all(int(accepted) and int(refused) for _, accepted, refused in counts)
