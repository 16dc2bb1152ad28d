"""Each way to install shardkit gives a package that does the main job away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

ROOT = Path(__file__).parents[1]
PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check")
# The dependencies and the build tools are this environment's, so that nothing is downloaded.
OFFLINE = ("--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir")

MAIN_JOB = """
import hashlib, json, sys, warnings
from torchvision.transforms import v2
import shardkit as sk
from shardkit import native

transform = v2.Compose([v2.RandomResizedCrop(64), v2.RandomHorizontalFlip()])
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    loader = sk.WebLoader("shards", 4, shuffle=True, seed=0, transform=transform, num_workers=int(sys.argv[1]))
    pixels = [
        [name, hashlib.sha256(image.numpy().tobytes()).hexdigest()]
        for _ in range(2) for batch in loader for name, image in zip(batch["filename"], batch["image"])
    ]
    loader.close()
    stats = sk.compute_stats("shards")
print(json.dumps({
    "package": sk.__file__,
    "native": native.BUILT and native._native.__file__,
    "warnings": [str(warning.message) for warning in caught if "C extension" in str(warning.message)],
    "pixels": sorted(pixels),
    "mean": [float(value) for value in stats.mean],
}))
"""


def run(*command, cwd, **environment):
    done = subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    noise = np.random.default_rng(0)
    for number in range(6):
        path = folder / f"class{number % 2}" / f"{number}.jpg"
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(noise.integers(0, 256, (200 + number, 300, 3), np.uint8)).save(path)
    return folder


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as it would be committed, so that no build product of the checkout leaks in."""
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT / "shardkit", folder / "shardkit")
    for path in filter(Path.is_file, ROOT.iterdir()):
        if path.name != ".git":
            shutil.copy(path, folder)
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    outer = [name for name in os.environ if name.startswith("GIT_")]  # A hook's would point at the checkout.
    with pytest.MonkeyPatch.context() as patch:
        for name in outer:
            patch.delenv(name)
        for command in (["init"], ["add", "."], ["commit", "-m", "Test"], ["clean", "-fdX"]):
            run(*git, *command, cwd=folder, GIT_CONFIG_GLOBAL=os.devnull)
        yield folder


@pytest.fixture(scope="module")
def sdist(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    build = "import sys, setuptools.build_meta as backend; backend.build_sdist(sys.argv[1])"
    run(sys.executable, "-c", build, folder, cwd=repository)
    return next(folder.glob("*.tar.gz"))


def install_and_run(requirement, photos, folder, workers=0, **environment):
    site = folder / "site"
    run(*PIP, "install", *OFFLINE, "--target", site, requirement, cwd=folder, **environment)
    written = run(site / "bin" / "shardkit", "write", photos, "shards", cwd=folder, PYTHONPATH=str(site))
    job = run(sys.executable, "-c", MAIN_JOB, str(workers), cwd=folder, PYTHONPATH=str(site))
    result = json.loads(job.stdout)
    originals = np.concatenate([np.array(Image.open(path)).reshape(-1, 3) for path in photos.glob("*/*")])
    assert Path(result["package"]).is_relative_to(site)
    assert not result["native"] or Path(result["native"]).is_relative_to(site)
    assert len(result["pixels"]) == 12
    assert result["mean"] == pytest.approx(originals.mean(axis=0) / 255, abs=1e-6)
    assert "C extension" not in job.stderr  # The workers do not repeat the warning.
    return result | {"write_warnings": written.stderr.count("C extension")}


def assert_compiled(result):
    assert result["native"]
    assert (result["write_warnings"], result["warnings"]) == (0, [])


def test_a_wheel_built_from_a_git_url(repository, photos, tmp_path):
    run(*PIP, "wheel", *OFFLINE, f"git+{repository.as_uri()}", cwd=tmp_path)
    (wheel,) = tmp_path.glob("shardkit-*-cp311-abi3-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert {"shardkit/py.typed", "shardkit/native/_native.pyi"} <= set(names)
    assert all(name.startswith("shardkit") for name in names)
    assert_compiled(install_and_run(wheel, photos, tmp_path, workers=1))


def test_the_sdist_gives_the_same_pixels_with_and_without_a_compiler(sdist, photos, tmp_path_factory):
    compiled = install_and_run(sdist, photos, tmp_path_factory.mktemp("compiled"))
    assert_compiled(compiled)

    folder = tmp_path_factory.mktemp("plain")
    plain = install_and_run(sdist, photos, folder, workers=1, CC=str(folder / "no-compiler"))
    assert plain["native"] is False
    assert (plain["write_warnings"], len(plain["warnings"])) == (1, 1)
    assert plain["pixels"] == compiled["pixels"]
