"""The option table agrees with all that it describes, and every way to make or plan a call follows it."""

import dataclasses
import inspect
import pydoc

import pytest
import torch

import foveal
from foveal import _native
from foveal._attention import _explicit, _schema
from foveal._attention._options import LEARNABLE, PUBLIC, REFUSED, RESTATED, SLICED, TABLE
from foveal._runtime import _tensors
from foveal.distributed import Sharding, _heads, _stripes
from support.ranks import Threads

X = torch.randn(1, 6, 2, 64, generator=torch.Generator().manual_seed(0))
STRATEGIES = {"ring": _stripes, "all_to_all": _heads}


def test_the_table_has_the_signatures_keywords_and_defaults():
    parameters = inspect.signature(foveal.attention).parameters
    keywords = {name: x.default for name, x in parameters.items() if x.kind is x.KEYWORD_ONLY}
    rows = {name: option.default for name, option in PUBLIC.items()}
    assert keywords == rows | {"out": None, "out_dtype": None, "return_lse": False}


def test_help_shows_the_signature_and_describes_every_keyword():
    assert "softcap: float | None = None" in pydoc.render_doc(foveal.attention)
    described = [line.partition(":")[0].strip().split(", ") for line in foveal.attention.__doc__.splitlines()]
    assert PUBLIC.keys() <= {name for names in described for name in names}


def test_the_extension_module_knows_every_row():
    tensors = (X, X, X, X.clone(), None, None, None)
    assert _native.explain_forward(tensors, dict.fromkeys(TABLE), _tensors.to_capsule)


def test_gradients_come_in_the_extension_modules_order():
    assert ("bias", "second_bias", "sinks", *(f"score_tensor_{n}" for n in range(12))) == LEARNABLE


def test_the_operators_take_every_public_option():
    assert [name for name, option in PUBLIC.items() if option.schema is None] == []


@pytest.mark.parametrize("align", ["top_left", 0, torch.tensor([1])], ids=repr)
def test_options_survive_the_operators_arguments(align):
    options = {"align": align, "window": (None, 0), "causal": False, "scale": 0.0, "sinks": X[0, 0, :, 0]}
    assert _schema.unflatten(*_schema.flatten(options)) == options


@pytest.mark.parametrize(
    "defaults",
    [{name: option.default for name, option in PUBLIC.items()}, dict.fromkeys(PUBLIC)],
    ids=["declared", "None"],
)
def test_spelling_out_defaults_changes_nothing(defaults):
    expected, state = foveal.attention(X, X, X), torch.get_rng_state()
    for given in defaults, *({name: value} for name, value in defaults.items()):
        assert torch.equal(foveal.attention(q=X, k=X, v=X, **given), expected)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("name", ["casual", *sorted(TABLE.keys() - PUBLIC.keys())])
@pytest.mark.parametrize("function", [foveal.attention, foveal.explain])
def test_other_keywords_are_refused_even_if_none(function, name):
    with pytest.raises(
        TypeError, match=rf"^{function.__name__}\(\) got an unexpected keyword argument '{name}'"
    ):
        function(X, X, X, **{name: None})


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_strategy_has_code_for_every_treatment_that_is_declared(strategy):
    module, treatments = STRATEGIES[strategy], {name: getattr(row, strategy) for name, row in TABLE.items()}
    assert {name for name in TABLE if treatments[name] is RESTATED} == set(module.RESTATED_OPTIONS)
    assert [name for name in TABLE if module.can_apply(name) == (treatments[name] is REFUSED)] == []


@pytest.mark.parametrize("treatment", [REFUSED, SLICED, RESTATED], ids=str)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_strategy_refuses_an_option_that_it_has_no_code_for(monkeypatch, strategy, treatment):
    monkeypatch.setitem(TABLE, "softcap", dataclasses.replace(TABLE["softcap"], **{strategy: treatment}))

    def attend(link):
        sharding = Sharding(6, strategy=strategy, group=link)
        x = sharding.shard(X, -3)
        with pytest.raises(ValueError, match=f"the {strategy} strategy cannot apply softcap"):
            foveal.distributed.attention(x, x, x, sharding=sharding, softcap=5.0)

    Threads().run(2, attend)


@pytest.fixture
def sources(monkeypatch):
    """`compile_kernels`, but it only lists what it would compile."""
    monkeypatch.setattr(_explicit, "compile_all", lambda sources, capability: sources)
    return _explicit.compile_kernels


def test_planning_follows_autocast(sources):
    narrow, bias = X.bfloat16(), torch.zeros(6, 6)
    expected = [plan(narrow, narrow, narrow, bias=bias) for plan in (sources, foveal.explain)]
    with torch.autocast("cpu", torch.bfloat16):
        assert [plan(X, X, X, bias=bias.half()) for plan in (sources, foveal.explain)] == expected


def test_planning_follows_the_tf32_switch(sources, monkeypatch):
    exact, allowed = sources(X, X, X), sources(X, X, X, allow_tf32=True)
    monkeypatch.setattr(_native, "explain_forward", lambda tensors, options, to_capsule: options)
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        assert sources(X, X, X) == allowed != exact
        assert foveal.explain(X, X, X)["allow_tf32"]
    finally:
        matmul.fp32_precision = before


@pytest.mark.parametrize(
    ("error", "message", "options"),
    [
        (
            ValueError,
            "column_mask was built for",
            {"column_mask": foveal.masks.chunks(6, size=2, causal=True)},
        ),
        (TypeError, "return_lse is 'no'", {"return_lse": "no"}),
        (TypeError, "sinks has dtype", {"sinks": torch.tensor([1, 2])}),
    ],
)
def test_planning_refuses_what_the_call_refuses(sources, error, message, options):
    for function in foveal.attention, foveal.explain, sources:
        with pytest.raises(error, match=message):
            function(X[:, :4], X, X, **options)
