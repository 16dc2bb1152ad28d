#!/bin/sh
# Installs the benchmark's peers on Debian or Ubuntu, into an environment of their own that also sees
# the packages of PYTHON, which must have shardkit. That environment is left as it is.
#
#     tools/bench/install_peers.sh FOLDER [PYTHON]
#     FOLDER/bin/python -m tools.bench PHOTOS
set -eu

folder=${1:?usage: tools/bench/install_peers.sh FOLDER [PYTHON]}
base=${2:-.venv/bin/python}
site='import sysconfig; print(sysconfig.get_path("purelib"))'

# FFCV has no wheels, and links against these.
if ! pkg-config --exists opencv4 libturbojpeg 2>/dev/null; then
    sudo=$([ "$(id -u)" = 0 ] || echo sudo)
    $sudo apt-get update
    $sudo apt-get install -y --no-install-recommends libopencv-dev libturbojpeg0-dev pkg-config
fi

"$base" -m venv "$folder"
python=$folder/bin/python
# addsitedir, unlike a bare path, also follows an editable install.
echo "import site; site.addsitedir('$("$base" -c "$site")')" > "$("$python" -c "$site")/base.pth"

"$python" -m pip install --upgrade pip setuptools wheel
"$python" -m pip install albumentations boto3 litdata nvidia-dali-cuda130 psutil pycocotools timm turboloader webdataset \
    assertpy fastargs numba opencv-python-headless pandas pytorch_pfn_extras terminaltables
"$python" -m pip install --no-build-isolation --no-deps ffcv
