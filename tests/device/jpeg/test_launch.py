"""NVRTC, and the launch code against a stand-in for the driver."""

import ctypes
import re
from ctypes import POINTER, c_char_p, c_int, c_uint, c_uint64, c_void_p
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from shardkit.device.jpeg import kernels as module
from shardkit.device.jpeg import launch, nvrtc
from shardkit.errors import ShardkitError
from tools.kernels.build import launcher, serial_library

# Handles have more than 32 bits, so that one which is passed as an int shows.
CONTEXT, MODULE, FUNCTIONS, STREAM = (number << 40 | 16 for number in range(1, 5))
IMAGE = b"\x7fELF\0 and more"
Out = POINTER(c_void_p)


class Driver:
    """Checks each call as the driver's documentation asks, and runs the CPU build. A callback cannot raise."""

    def __init__(self):
        self.faults, self.stack, self.failing, self.errs = [], [], None, False
        self.is_ready, self.launches, self._run = False, 0, launcher(serial_library())
        for name, function, *argtypes in (
            ("cuInit", self._init, c_uint),
            ("cuGetErrorName", self._name, c_int, Out),
            ("cuDeviceGet", self._device, POINTER(c_int), c_int),
            ("cuDevicePrimaryCtxRetain", self._retain, Out, c_int),
            ("cuCtxPushCurrent_v2", self.stack.append, c_void_p),
            ("cuCtxPopCurrent_v2", self._pop, Out),
            ("cuModuleLoadData", self._load, Out, c_void_p),
            ("cuModuleGetFunction", self._function, Out, c_void_p, c_char_p),
            ("cuLaunchKernel", self._launch, c_void_p, *[c_uint] * 7, c_void_p, Out, Out),
        ):
            setattr(self, name, ctypes.CFUNCTYPE(c_int, *argtypes)(self._guarded(name, function)))

    def _guarded(self, name, function):
        def call(*args):
            try:
                assert self.is_ready or name in ("cuInit", "cuGetErrorName")
                return 700 if name == self.failing else function(*args) or 0
            except Exception as error:
                self.faults.append((name, error))
                return 1

        return call

    def _init(self, flags):
        assert flags == 0
        self.is_ready = True

    def _name(self, status, out):
        self._text = ctypes.create_string_buffer(b"CUDA_ERROR_%d" % status)
        out[0] = ctypes.addressof(self._text)

    def _device(self, out, ordinal):
        out[0] = 100 + ordinal

    def _retain(self, out, device):
        assert device == 101
        out[0] = CONTEXT

    def _pop(self, out):
        out[0] = self.stack.pop()

    def _load(self, out, image):
        assert self.stack == [CONTEXT] and ctypes.string_at(image, len(IMAGE)) == IMAGE
        out[0] = MODULE

    def _function(self, out, loaded, name):
        assert self.stack == [CONTEXT] and loaded == MODULE
        out[0] = FUNCTIONS + re.findall(rb"^KERNEL (\w+)", nvrtc.MAIN.read_bytes(), re.M).index(name)

    def _launch(self, function, blocks, y, z, threads, down, deep, shared, stream, parameters, extra):
        assert self.stack == [CONTEXT] and stream == STREAM and not extra
        assert 0 < blocks < 2**31 and (y, z, threads, down, deep, shared) == (1, 1, 128, 1, 1, 0)
        arguments = [c_uint64.from_address(parameters[i]).value for i in range(8)]
        assert all(address % 8 == 0 for address in arguments[:3])
        self.launches += 1
        self._run([(function - FUNCTIONS, blocks, threads, arguments)])
        if self.errs and nvrtc.KERNELS[function - FUNCTIONS] == "store":
            ctypes.c_uint8.from_address(arguments[4]).value ^= 1


@pytest.fixture
def cuda(monkeypatch, compiler):
    """A second GPU of compute capability 9.0, whose memory is the CPU's."""
    driver, real = Driver(), module.Kernels
    monkeypatch.setattr(module, "driver", lambda: driver)
    monkeypatch.setattr(module, "Kernels", lambda device, launch: real(torch.device("cpu"), launch))
    monkeypatch.setattr(nvrtc, "architectures", lambda: [75, 80, 90])
    monkeypatch.setattr(nvrtc, "cached", {"sm_90": IMAGE}.get)
    monkeypatch.setattr(torch.version, "cuda", torch.version.cuda or "12.8")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: SimpleNamespace(cuda_stream=STREAM))
    module._started.cache_clear()
    yield driver
    module._started.cache_clear()
    assert driver.faults == [] and driver.stack == []


@pytest.fixture
def library():
    try:
        return nvrtc.library()
    except ShardkitError as error:
        pytest.skip(str(error))


def test_the_kernels_start_once_through_the_driver(cuda):
    assert module.kernels_for(torch.device("cuda")) is module.kernels_for(torch.device("cuda:1"))
    assert cuda.launches > 100


@pytest.mark.parametrize("function", ["cuInit", "cuCtxPushCurrent_v2", "cuModuleLoadData", "cuLaunchKernel"])
def test_a_failed_call_is_named(cuda, function):
    cuda.failing = function
    with pytest.raises(ShardkitError, match=f"{function} failed with CUDA_ERROR_700"):
        module.kernels_for(torch.device("cuda"))


def test_wrong_pixels_fail_the_check(cuda):
    cuda.errs = True
    with pytest.raises(ShardkitError, match="do not give the CPU's bytes"):
        module.kernels_for(torch.device("cuda"))


def test_another_kind_of_device_is_refused():
    with pytest.raises(ShardkitError, match="need an NVIDIA GPU"):
        module.kernels_for(torch.device("cpu"))


def test_a_card_newer_than_nvrtc_gets_ptx(monkeypatch):
    monkeypatch.setattr(nvrtc, "architectures", lambda: [75, 80, 90])
    assert [nvrtc.target_for(x) for x in (75, 86, 90, 120)] == ["sm_75", "compute_80", "sm_90", "compute_90"]
    with pytest.raises(ShardkitError, match=r"capability 6\.1"):
        nvrtc.target_for(61)


@pytest.mark.parametrize(
    ("header", "signatures"), [("cuda.h", launch._SIGNATURES), ("nvrtc.h", nvrtc._SIGNATURES)]
)
def test_the_argtypes_are_the_headers(header, signatures):
    if not (path := next(Path(torch.__file__).parents[1].glob(f"nvidia/*/include/{header}"), None)):
        pytest.skip(f"torch's wheels have brought no {header}")
    text, numbers = path.read_text(errors="replace"), {"unsigned": c_uint, "size_t": ctypes.c_size_t}
    numbers |= dict.fromkeys(("int", "CUdevice", "CUresult", "nvrtcResult"), c_int)
    for name, argtypes in signatures.items():
        plain = name.removesuffix("_v2")
        assert bool(re.search(rf"#define {plain} +{plain}_v\d", text)) == (name != plain)
        parameters = re.search(rf"^\w[\w *]*\b{plain}\(([^)]*)\);", text, re.M)[1].split(",")
        for parameter, ours in zip(parameters, argtypes, strict=True):
            number = numbers.get(parameter.split()[0].rstrip("*"))
            if number:
                assert ours is (POINTER(number) if "*" in parameter else number), (name, parameter)
            else:
                assert ours in (c_void_p, c_char_p, Out, POINTER(c_char_p)), (name, parameter)


@pytest.mark.parametrize("capability", [75, 80, 90, None])
def test_nvrtc_makes_a_cubin(library, capability):
    image = nvrtc.compiled(nvrtc.target_for(capability or max(nvrtc.architectures())))
    assert image.startswith(b"\x7fELF") and all(f".text.{name}\0".encode() in image for name in nvrtc.KERNELS)


def test_the_ptx_has_eight_arguments_and_no_loose_arithmetic(library):
    """The driver may fuse an addition or a product that has no rounding mode."""
    ptx = nvrtc.compiled(nvrtc.target_for(999)).decode()
    assert ptx.endswith("\0")
    for name in nvrtc.KERNELS:
        assert re.findall(r"\.param \.(\w+)", re.search(rf"\.entry {name}\(([^)]*)", ptx)[1]) == ["u64"] * 8
    assert re.findall(r"\b(?:add|sub|mul|mad)\.f(?:32|64)|fma\.rn\.f64|\.approx|div\.full|\.ftz", ptx) == []


def test_a_failed_compile_shows_its_log(library, monkeypatch, tmp_path):
    (tmp_path / "kernels.cu").write_text("nonsense here;")
    monkeypatch.setattr(nvrtc, "MAIN", tmp_path / "kernels.cu")
    with pytest.raises(ShardkitError, match=r"NVRTC_ERROR_COMPILATION.*nonsense"):
        nvrtc.compiled("sm_80")


def test_the_cache_survives_damage_and_a_folder_it_cannot_write(library, monkeypatch, tmp_path):
    targets = []
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(nvrtc, "compiled", lambda target: targets.append(target) or IMAGE)
    assert nvrtc.cached("sm_90") == nvrtc.cached("sm_90") == IMAGE and len(targets) == 1
    (path,) = nvrtc.cache_folder().iterdir()
    path.write_bytes(path.read_bytes()[:-1])
    assert nvrtc.cached("sm_90") == nvrtc.cached("sm_90") == IMAGE and len(targets) == 2
    monkeypatch.setenv("XDG_CACHE_HOME", str(path))
    assert nvrtc.cached("sm_90") == IMAGE and len(targets) == 3
