"""The `foveal` command. Each subcommand imports what it needs, so `info` and `--help` work without torch."""

import argparse
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path

import foveal

REQUIRED_PACKAGES = {
    "info": (),
    "demo": ("torch", "tqdm"),
    "bench": ("torch", "matplotlib", "tqdm"),
    "warm": (),
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    if missing := missing_packages(arguments.command):
        arguments.parser.error(f"some packages are missing; run: pip install {' '.join(missing)}")
    status: int = arguments.run(arguments)
    return status


def missing_packages(command: str) -> list[str]:
    return [name for name in REQUIRED_PACKAGES[command] if importlib.util.find_spec(name) is None]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="foveal", description="Exact fused attention.")
    parser.add_argument("--version", action="version", version=f"foveal {foveal.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    demo = commands.add_parser("demo", help="train a small GPT with foveal and with PyTorch's SDPA")
    demo.set_defaults(run=_demo, parser=demo)
    demo.add_argument("--device", choices=("cpu", "cuda"), help="default: the GPU, if foveal supports it")
    demo.add_argument("--steps", type=int, help="training steps of each run")

    info = commands.add_parser("info", help="report devices, back ends, NVRTC and the kernel cache")
    info.set_defaults(run=_info, parser=info)

    bench = commands.add_parser("bench", help="measure foveal beside other attention kernels")
    bench.set_defaults(run=_bench, parser=bench)
    bench.add_argument(
        "patterns",
        nargs="*",
        metavar="PATTERN",
        help="glob over case names, such as 'dense/*' (default: all GPU cases, or 'cpu/*' with no GPU)",
    )
    bench.add_argument(
        "--random",
        type=int,
        metavar="N",
        help="draw N calls as models and engines make them, and compare each with its roofline",
    )
    bench.add_argument("--seed", type=int, help="of those draws (default: 0)")
    bench.add_argument("--wide", action="store_true", help="draw wide, latent and top-k calls instead")
    bench.add_argument("--list", action="store_true", help="print the names of the cases and run nothing")
    bench.add_argument("--pass", dest="phase", choices=("fwd", "bwd"), help="default: both")
    bench.add_argument(
        "--backend", choices=("sm80", "sm90"), help="default: the one that a call gets unasked"
    )
    bench.add_argument(
        "--peers",
        help="'none', or some of cudnn,flash,efficient,fa3,fa4,flex,sdpa,cuequivariance,plain,compiled "
        "(default: all but fa4, flex and compiled)",
    )
    bench.add_argument(
        "--out",
        type=Path,
        default=Path("bench-results"),
        metavar="FOLDER",
        help="where bench.md, bench.json and bench.png go (default: %(default)s)",
    )

    warm = commands.add_parser("warm", help="compile a program's GPU kernels ahead of time, with no GPU")
    warm.set_defaults(run=_warm, parser=warm)
    warm.add_argument(
        "--capability", required=True, help="the GPUs' compute capabilities, such as 9.0 or 8.0,8.9"
    )
    warm.add_argument(
        "--exact", action="store_true", help="cover only the lengths and batch sizes that PROGRAM uses"
    )
    warm.add_argument("-m", dest="is_module", action="store_true", help="PROGRAM is the name of a module")
    warm.add_argument(
        "program", metavar="PROGRAM", help="a Python script that makes the calls on CPU tensors"
    )
    warm.add_argument(
        "arguments", metavar="...", nargs=argparse.REMAINDER, help="its arguments"
    ).required = False
    return parser


def _demo(arguments: argparse.Namespace) -> int:
    from foveal._cli.demo import command

    try:
        recipe = command.choose_recipe(arguments.device, arguments.steps)
    except ValueError as error:
        arguments.parser.error(str(error))
    command.run(recipe)
    return 0


def _info(_arguments: argparse.Namespace) -> int:
    from foveal._cli._info import report

    print(report({command: missing_packages(command) for command in REQUIRED_PACKAGES}))
    return 0


def _bench(arguments: argparse.Namespace) -> int:
    from foveal._cli.bench import command
    from foveal._cli.bench.sweep import command as sweep

    is_sweep = arguments.random is not None
    if arguments.seed is not None and not is_sweep:
        arguments.parser.error("--seed needs --random")
    if arguments.wide and not is_sweep:
        arguments.parser.error("--wide needs --random")
    if arguments.peers is not None and is_sweep:
        arguments.parser.error("--random compares with the roofline, so it takes no --peers")
    try:
        seed = arguments.seed or 0
        among = sweep.drawn_cases(arguments.random, seed, arguments.wide) if is_sweep else command.CASES
        if arguments.list:
            command.list_cases(arguments.patterns, among)
            return 0
        peers = command.choose_peers(arguments.peers)
        cases = command.choose_cases(arguments.patterns or ["*"] * is_sweep, arguments.backend, among)
        arguments.out.mkdir(parents=True, exist_ok=True)
    except ValueError as error:
        arguments.parser.error(str(error))
    except OSError as error:
        arguments.parser.error(f"--out must be a folder that can be written: {error}")
    if is_sweep:
        return 0 if sweep.run(cases, arguments.phase, arguments.out, arguments.backend) else 1
    return 0 if command.run(cases, arguments.phase, peers, arguments.out, arguments.backend) else 1


def _warm(arguments: argparse.Namespace) -> int:
    from foveal._cli import _warm

    try:
        needs = _warm.Needs(_warm.parse_capabilities(arguments.capability), any_size=not arguments.exact)
    except ValueError as error:
        arguments.parser.error(str(error))
    try:
        with needs.listening():
            _warm.run_program(arguments.program, arguments.arguments, is_module=arguments.is_module)
    except _warm.ProgramError as error:
        arguments.parser.error(str(error))
    try:
        _warm.fill_cache(needs)
    except RuntimeError as error:
        print(f"foveal warm: {error}", file=sys.stderr)
        return 1
    return 0
