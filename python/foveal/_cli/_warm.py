"""`foveal warm`: runs a program, and compiles the kernels that its calls would launch on a GPU."""

import contextlib
import importlib.util
import os
import re
import runpy
import sys
import zipfile
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from foveal import _native
from foveal._runtime import _hook, _kernels

_OLDEST_CAPABILITY = 80
_DLPACK_CPU = 1


def parse_capabilities(listed: str) -> list[int]:
    """Turns "8.0,9.0" into [80, 90]."""
    if not re.fullmatch(r"\d{1,2}\.\d(,\d{1,2}\.\d)*", listed):
        raise ValueError(f"--capability was {listed!r}; give one or more such as 9.0 or 8.0,8.9")
    capabilities = sorted({int(each.replace(".", "")) for each in listed.split(",")})
    if capabilities[0] < _OLDEST_CAPABILITY:
        raise ValueError(f"--capability was {listed!r}; foveal needs 8.0 or later")
    return capabilities


class Needs:
    """What a GPU of each compute capability would launch, or refuse, for the calls made while `listening`.

    With `any_size`, also what it would launch for those calls at other lengths and batch sizes.
    """

    def __init__(self, capabilities: Sequence[int], *, any_size: bool = False) -> None:
        self.sources: dict[int, set[tuple[str, str]]] = {capability: set() for capability in capabilities}
        self.refusals: set[str] = set()
        self._any_size = {capability: _native.AnySize(capability) for capability in capabilities if any_size}

    def listening(self) -> contextlib.AbstractContextManager[None]:
        return _hook.routed_to(self)

    def forward(self, *arguments: Any) -> None:
        self._run_pass(_native.forward, _native.forward_sources, _native.AnySize.forward_sources, *arguments)

    def backward(self, *arguments: Any) -> None:
        self._run_pass(
            _native.backward, _native.backward_sources, _native.AnySize.backward_sources, *arguments
        )

    def append_kv(self, call: Any, to_capsule: Any, *resources: Any) -> None:
        _native.append_kv(call, to_capsule, *resources)
        self._note(_native.append_kv_sources, call, to_capsule)

    def classify(self, call: Any, to_capsule: Any, *resources: Any) -> None:
        _native.classify(call, to_capsule, *resources)
        self._note(_native.classify_sources, call, to_capsule)

    def merge(self, call: Any, to_capsule: Any, *resources: Any) -> None:
        _native.merge(call, to_capsule, *resources)
        self._note(_native.merge_sources, call, to_capsule)

    def quantise(self, call: Any, to_capsule: Any, *resources: Any) -> None:
        _native.quantise(call, to_capsule, *resources)
        self._note(_native.quantise_sources, call, to_capsule)

    def softmax(self, call: Any, to_capsule: Any, *resources: Any) -> None:
        _native.softmax(call, to_capsule, *resources)
        self._note(_native.softmax_sources, call, to_capsule)
        self._note_any_size(_native.AnySize.softmax_sources, call, to_capsule)

    def _run_pass(
        self,
        run: Any,
        list_sources: Any,
        list_at_any_size: Any,
        tensors: Any,
        options: dict[str, Any],
        to_capsule: Any,
        *resources: Any,
    ) -> None:
        # A program that asks for a GPU's back end must still run here.
        on_cpu = tensors[0].__dlpack_device__()[0] == _DLPACK_CPU
        run(tensors, options | {"backend": None} if on_cpu else options, to_capsule, *resources)
        if options.get("backend") != "cpu":
            self._note(list_sources, tensors, options, to_capsule)
            self._note_any_size(list_at_any_size, tensors, options, to_capsule)

    def _note(self, list_sources: Callable[..., list[tuple[str, str]]], *arguments: Any) -> None:
        for capability, sources in self.sources.items():
            try:
                sources.update(list_sources(*arguments, capability))
            except (TypeError, ValueError) as refusal:
                # Raised inside the program, it could be caught there and go unreported.
                self.refusals.add(f"compute capability {capability / 10} would refuse a call: {refusal}")

    def _note_any_size(self, list_sources: Callable[..., list[tuple[str, str]]], *arguments: Any) -> None:
        for capability, any_size in self._any_size.items():
            # `_note` has reported any refusal of the call itself.
            with contextlib.suppress(TypeError, ValueError):
                self.sources[capability].update(list_sources(any_size, *arguments))


class ProgramError(ValueError):
    """There is nothing to run. The program's own failures keep their types and tracebacks."""


def run_program(program: str, arguments: Sequence[str], *, is_module: bool) -> None:
    """As `python program` or `python -m program` would. A failure, by exception or exit status, passes on."""
    folder = Path.cwd() if is_module else Path(os.path.realpath(program)).parent
    argv, path = sys.argv, sys.path
    sys.argv, sys.path = [program, *arguments], [str(folder), *path]
    try:
        # Looking for a module imports its packages, which are part of the program.
        if fault := _module_fault(program) if is_module else _file_fault(program):
            raise ProgramError(f"PROGRAM was {program!r}, but {fault}")
        if is_module:
            runpy.run_module(program, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(program, run_name="__main__")
    except SystemExit as end:
        if end.code not in (None, 0):
            raise
    finally:
        sys.argv, sys.path = argv, path


def _module_fault(name: str) -> str | None:
    spec = _find_module(name)
    if spec is None:
        return "there is no such module" + ("; leave out -m to run a file" if name.endswith(".py") else "")
    if spec.submodule_search_locations is not None:
        spec = _find_module(f"{name}.__main__")
        if spec is None or spec.submodule_search_locations is not None:
            return "that package has no __main__ module; name one of its modules"
    get_code = getattr(spec.loader, "get_code", None)
    if get_code is None or get_code(spec.name) is None:
        return "that module has no Python code to run"
    return None


def _find_module(name: str) -> ModuleSpec | None:
    # The top-level __main__ is this command.
    if name == "__main__" or not all(name.split(".")):
        return None
    try:
        return importlib.util.find_spec(name)
    except ModuleNotFoundError as missing:
        if f"{name}.".startswith(f"{missing.name}."):
            return None
        raise


def _file_fault(path: str) -> str | None:
    try:
        script = Path(path, "__main__.py") if Path(path).is_dir() else Path(path)
        if not script.is_file():
            return "there is no such file"
        script.open("rb").close()
    except OSError as error:
        return f"it cannot be read: {error.strerror}"
    if zipfile.is_zipfile(script):
        with zipfile.ZipFile(script) as archive:
            if {"__main__.py", "__main__.pyc"}.isdisjoint(archive.namelist()):
                return "that archive has no __main__.py"
    return None


def fill_cache(needs: Needs) -> None:
    """Raises RuntimeError unless the cache then holds all that the program needs."""
    if needs.refusals:
        raise RuntimeError("\n".join(sorted(needs.refusals)))
    if not all(needs.sources.values()):
        raise RuntimeError(
            "the program made no call that needs a GPU kernel; other processes' calls do not count"
        )
    folder = _native.cache_directory()
    for capability, sources in needs.sources.items():
        missing = [source for source in sources if not _native.is_cached(*source, capability)]
        print(f"Compute capability {capability / 10}: compiling {len(missing)} of {len(sources)} kernels.")
        _kernels.compile_all(missing, capability)
        # Compiling succeeds even if the cache cannot be written, so check that it was.
        if not all(_native.is_cached(*source, capability) for source in missing):
            raise RuntimeError(
                f"the kernels could not be kept in {folder!r}; set FOVEAL_CACHE_DIR to a folder with room"
            )
    print(f"The kernels are in {folder}.")
