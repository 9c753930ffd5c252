"""An NVRTC that cannot serve the GPU does not hide one that can. Stand-ins play old NVRTCs and drivers."""

import json
import os
import shutil
import subprocess
import sys

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")]

NEVER_CALLED = (
    "CompileProgram CreateProgram DestroyProgram GetCUBIN GetCUBINSize GetErrorString GetProgramLog "
    "GetProgramLogSize"
)
ASK = """
import ctypes, json, sys
loaded, wheels, capability = json.loads(sys.argv[1])
for library in loaded:
    ctypes.CDLL(library)
sys.path[:0] = wheels
from foveal import _native
try:
    print(*_native.nvrtc_for(capability))
except RuntimeError as error:
    print(error)
"""


def build(file, source):
    file.parent.mkdir(parents=True)
    command = ["g++", "-shared", "-fPIC", "-xc", "-", f"-Wl,-soname,{file.name}", "-o", file]
    subprocess.run(command, input=source, text=True, check=True)
    return str(file)


def driver(folder, major):
    source = f"int cuDriverGetVersion(int* version) {{ *version = {major}020; return 0; }}"
    return build(folder / "libcuda.so.1", source)


def nvrtc(folder, major, minor, architecture):
    source = f"""
        int nvrtcVersion(int* major, int* minor) {{ *major = {major}; *minor = {minor}; return 0; }}
        int nvrtcGetNumSupportedArchs(int* count) {{ *count = 1; return 0; }}
        int nvrtcGetSupportedArchs(int* all) {{ *all = {architecture}; return 0; }}
    """
    source += "".join(f"void nvrtc{name}(void) {{}}" for name in NEVER_CALLED.split())
    return build(folder / f"libnvrtc.so.{major}", source)


def ask(capability, loaded, wheels=(), **environment):
    arguments = json.dumps([loaded, list(map(str, wheels)), capability])
    command = [sys.executable, "-c", ASK, arguments]
    return subprocess.check_output(command, env=os.environ | environment, text=True).strip()


# No real NVRTC knows a compute capability of 50.x.
def test_a_loaded_nvrtc_serves_a_later_gpu_of_a_major_version_that_it_knows(tmp_path):
    loaded = [driver(tmp_path / "driver", 13), nvrtc(tmp_path / "torch", 12, 8, 500)]
    assert ask(503, loaded) == "12.8 500"


def test_each_piece_of_the_errors_advice_works(tmp_path):
    loaded = [driver(tmp_path / "driver", 12), nvrtc(tmp_path / "torch", 12, 4, 90)]
    refusal = ask(500, loaded)
    assert refusal.startswith("NVRTC 12.4 does not know GPUs of compute capability 50.0")
    assert "nvidia-cuda-nvrtc-cu12" in refusal
    assert "LD_LIBRARY_PATH" in refusal
    nvrtc(tmp_path / "packages/nvidia/cuda_nvrtc/lib", 12, 9, 500)
    assert ask(500, loaded, [tmp_path / "packages"]) == "12.9 500"
    nvrtc(tmp_path / "lib64", 12, 8, 500)
    assert ask(500, loaded, LD_LIBRARY_PATH=str(tmp_path / "lib64")) == "12.8 500"


def test_an_nvrtc_beyond_the_driver_is_passed_over(tmp_path):
    loaded = [driver(tmp_path / "driver", 12), nvrtc(tmp_path / "torch", 13, 0, 500)]
    assert ask(500, loaded).startswith("NVRTC 13.0 makes kernels that this driver, for CUDA 12, cannot load")
    nvrtc(tmp_path / "packages/nvidia/cuda_nvrtc/lib", 12, 9, 500)
    assert ask(500, loaded, [tmp_path / "packages"]) == "12.9 500"
