"""`foveal info`: what this installation can do, and what to install for the rest."""

import importlib.util
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import foveal
from foveal import _native

OLDEST_CAPABILITY = 80
GPU_BACKENDS = {
    "sm80": (range(OLDEST_CAPABILITY, 1000), "a GPU of compute capability 8.0 or later"),
    "sm90": (range(90, 91), "a Hopper GPU (compute capability 9.0)"),
}


def report(missing_packages: Mapping[str, Sequence[str]]) -> str:
    """`missing_packages` lists what each subcommand lacks."""
    # torch goes first: importing it loads the NVRTC of its wheel, which is the first that calls will try.
    lines = [("foveal", foveal.__version__), ("torch", _torch()), *_hardware(), ("kernel cache", _cache())]
    for command, packages in missing_packages.items():
        if packages:
            lines.append((f"foveal {command}", f"needs: pip install {' '.join(packages)}"))
    return "\n".join(f"{topic:14}{text}" for topic, text in lines)


def _torch() -> str:
    if importlib.util.find_spec("torch") is None:
        return "not installed; foveal.attention needs: pip install torch"
    import torch

    if torch.version.cuda is None:
        return f"{torch.__version__}, built without CUDA; to use a GPU, install a CUDA build of torch"
    return f"{torch.__version__}, built for CUDA {torch.version.cuda}"


def _hardware() -> Iterator[tuple[str, str]]:
    try:
        devices = _native.devices()
    except RuntimeError as error:
        devices = []
        yield "GPU", f"none: {error}"
    for device in devices:
        size = f"{device.sm_count} multiprocessors"
        yield f"GPU {device.index}", f"{device.name}, {_named(device.capability)}, {size}"
    present = {device.capability for device in devices if device.capability >= OLDEST_CAPABILITY}
    compilers = {capability: _nvrtc(capability) for capability in sorted(present) or [OLDEST_CAPABILITY]}
    for text in dict.fromkeys(text for text, _ in compilers.values()):
        yield "NVRTC", text
    yield "cpu back end", f"ready, using {_native.cpu_instruction_set()} instructions"
    for backend, (capabilities, gpu) in GPU_BACKENDS.items():
        served = [capability for capability in present if capability in capabilities]
        needs = [] if served else [gpu]
        if not all(compilers[capability][1] for capability in served or compilers):
            needs.append("NVRTC")
        yield f"{backend} back end", f"needs {' and '.join(needs)}" if needs else "ready"


def _named(capability: int) -> str:
    return "compute capability {}.{}".format(*divmod(capability, 10))


def _nvrtc(capability: int) -> tuple[str, bool]:
    """What to say of the NVRTC for such a GPU, and whether there is one."""
    try:
        version, architecture = _native.nvrtc_for(capability)
    except RuntimeError as error:
        return f"none: {error}", False
    if architecture == capability:
        return version, True
    return f"{version}, whose kernels for {_named(architecture)} also run on {capability / 10}", True


def _cache() -> str:
    folder = _native.cache_directory()
    if not folder:
        return "none; set FOVEAL_CACHE_DIR to keep compiled kernels between runs"
    try:
        sizes = [entry.stat().st_size for entry in Path(folder).glob("*.kernel")]
    except OSError as error:
        return f"{folder} cannot be read: {error.strerror}"
    return f"{folder}, {len(sizes)} {'entry' if len(sizes) == 1 else 'entries'}, {sum(sizes) / 2**20:.1f} MiB"
