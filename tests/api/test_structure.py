"""Rules about which module may name what."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGE, TESTS = ROOT / "python/foveal", ROOT / "tests"
NAMED_TUPLE_METHODS = {"_asdict", "_make", "_replace"}
ENUM_TABLES = {"_member_map_", "_member_names_", "_value2member_map_"}
VLLM_NAMES = {"_q_scale", "_k_scale", "_v_scale"}
# What that adapter needs of transformers itself.
TRANSFORMERS_NAMES = {
    "_attn_implementation",
    "_can_set_attn_implementation",
    "_preprocess_mask_arguments",
    "_supports_flash_attn",
    "_supports_flex_attn",
    "_supports_sdpa",
}


def parsed(folder, but=None):
    paths = (path for path in folder.rglob("*.py") if but is None or not path.is_relative_to(folder / but))
    return {str(path.relative_to(folder)): list(ast.walk(ast.parse(path.read_text()))) for path in paths}


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def imported(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def defined(nodes):
    for node in nodes:
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                yield name
            case ast.Attribute(attr=name, ctx=ast.Store()):
                yield name


def foreign_private_names(nodes, own):
    """Syntax does not show which objects are tensors, so every attribute that foveal lacks counts."""
    for name in imported(nodes):
        if name.split(".")[0] == "torch" and any(map(is_private, name.split("."))):
            yield name
    for node in nodes:
        match node:
            case (
                ast.Attribute(attr=name)
                | ast.Call(func=ast.Name(id="getattr" | "hasattr"), args=[_, ast.Constant(value=name), *_])
            ) if is_private(name) and (name not in own or ast.unparse(node).startswith("torch.")):
                yield name


def test_only_the_torch_folder_names_private_parts_of_pytorch():
    modules = parsed(PACKAGE, but="_torch")
    own = {name for nodes in modules.values() for name in defined(nodes)}
    own |= NAMED_TUPLE_METHODS | ENUM_TABLES | VLLM_NAMES | TRANSFORMERS_NAMES
    assert [
        (path, name) for path, nodes in modules.items() for name in foreign_private_names(nodes, own)
    ] == []


@pytest.mark.parametrize(
    "source",
    [
        "torch._C.f()",
        "x._version",
        "from torch.utils import _pytree",
        "import torch._dynamo",
        "getattr(x, '_base')",
    ],
)
def test_that_rule_finds_each_way_to_name_one(source):
    assert list(foreign_private_names(list(ast.walk(ast.parse(source))), set()))


def test_no_call_bypasses_the_hook_of_foveal_warm():
    computing = {f"_native.{name}" for name in ("forward", "backward", "append_kv", "merge", "softmax")}
    users = {
        path
        for path, nodes in parsed(PACKAGE).items()
        for node in nodes
        if isinstance(node, ast.Attribute) and ast.unparse(node) in computing
    }
    assert users == {"_cli/_warm.py"}


def importers(modules, prefix):
    return [path for path, nodes in modules.items() if any(x.startswith(prefix) for x in imported(nodes))]


def test_the_package_imports_no_test_tools():
    assert importers(parsed(PACKAGE), ("unittest", "pytest")) == []


def test_only_the_benchmarks_own_tests_import_it():
    assert importers(parsed(TESTS, but="bench"), "foveal._cli.bench") == []


@pytest.mark.slow
def test_an_eager_call_does_not_import_dynamo():
    program = """
import sys, torch, foveal
x = torch.ones(1, 1, 1, 8, requires_grad=True)
foveal.attention(x, x, x, causal=True).sum().backward()
foveal.append_kv, foveal.merge, foveal.scaled_masked_softmax, foveal.evoformer_attention
assert "torch._dynamo" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
