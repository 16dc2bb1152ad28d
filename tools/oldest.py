"""Prints pip constraints that hold each dependency at the oldest series that pyproject.toml allows."""

import re
import tomllib
from pathlib import Path


def main() -> None:
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    for requirement in (*project["dependencies"], *extras["s3"], *extras["hub"], *extras["dask"]):
        if floor := re.match(r"([\w.-]+)>=([\d.]+)", requirement):
            name, version = floor.groups()
            print(f"{name}=={version}{'' if '.' in version else '.0'}.*")
    print("pyarrow<25")  # The tests need it, and the newest do not import beside NumPy 1.


if __name__ == "__main__":
    main()
