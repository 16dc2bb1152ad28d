import re
import subprocess
import sys
from pathlib import Path

FUZZ = Path(__file__).parents[2] / "tools" / "fuzz.py"


def test_a_short_seeded_pass_finds_nothing_and_reaches_both_outcomes():
    done = subprocess.run([sys.executable, FUZZ, "--cases", "300"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    counts = re.findall(r"(\w+) +(\d+) accepted +(\d+) refused", done.stdout)
    assert {"tar_scan", "tar_index", "record", "dataset"} <= {name for name, *_ in counts}
    assert all(int(accepted) and int(refused) for _, accepted, refused in counts)
