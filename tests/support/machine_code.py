"""Makes a kernel's machine code, and follows its registers."""

import collections
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import triton
from cuda.bindings import nvrtc

SOURCES = Path(__file__).parents[2] / "src"
# These only carry a value that something else has made.
COPIES = {"MOV", "CS2R", "LDL"}


class Compiled(NamedTuple):
    cubin: bytes
    log: str


class Instruction(NamedTuple):
    text: str
    is_conditional: bool

    @property
    def name(self):
        return "MOV" if "MOV" in self.text else self.text.split()[0].split(".")[0]

    def written(self):
        operation, _, operands = self.text.partition(" ")
        first = re.match(r"R(\d+)", operands)
        widths = {r"LDSM.*\.4|\.128": 4, r"LDSM.*\.2|\.64|WIDE|CS2R": 2}
        count = next((count for pattern, count in widths.items() if re.search(pattern, operation)), 1)
        return range(int(first[1]), int(first[1]) + count) if first else range(0)


def compile_for_hopper(source):
    """The cubin, and the log with what ptxas says of it."""
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    options = [b"-arch=sm_90a", b"-std=c++20", b"-default-device", b"-Xptxas=-v", f"-I{SOURCES}".encode()]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
    cubin = bytes(nvrtc.nvrtcGetCUBINSize(program)[1])
    nvrtc.nvrtcGetCUBIN(program, cubin)
    nvrtc.nvrtcDestroyProgram(program)
    return Compiled(cubin, log.decode())


def disassemble(source, folder):
    (folder / "kernel.cubin").write_bytes(compile_for_hopper(source).cubin)
    return subprocess.check_output(
        [triton.knobs.nvidia.nvdisasm.path, "-c", folder / "kernel.cubin"], text=True
    )


def parse(listing):
    """The instructions, and for each the numbers of those that can run just before it."""
    instructions, labels = [], {}
    for label, condition, text in re.findall(r"(\.L_x_\d+):|/\*[0-9a-f]{4,}\*/ +(@\S+ +)?(.*?) ?;", listing):
        if label:
            labels[label] = len(instructions)
        else:
            instructions.append(Instruction(text, bool(condition)))
    before = collections.defaultdict(list)
    for number, instruction in enumerate(instructions):
        if instruction.name == "BRA":
            before[labels[re.search(r"\.L_x_\d+", instruction.text)[0]]].append(number)
        if instruction.name not in {"BRA", "EXIT"} or instruction.is_conditional or "," in instruction.text:
            before[number + 1].append(number)
    return instructions, before


def makers_of_factors(listing):
    """For each register that a wgmma takes as a factor, the kinds of instruction that may have set it."""
    instructions, before = parse(listing)

    def makers(register, start):
        found, seen, due = set(), set(), list(before[start])
        while due:
            if (number := due.pop()) in seen:
                continue
            seen.add(number)
            writes = register in instructions[number].written()
            if writes:
                found.add(instructions[number].name)
            if not writes or instructions[number].is_conditional:
                due += before[number]
        return frozenset(found - COPIES)

    return {
        makers(int(first[1]) + further, number)
        for number, instruction in enumerate(instructions)
        if (first := re.match(r"\w+GMMA\S+ R\d+, R(\d+),", instruction.text))
        for further in range(4)
    }
