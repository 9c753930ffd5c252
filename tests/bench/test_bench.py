import json
import statistics
from dataclasses import replace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import foveal
from foveal import masks
from foveal._attention import _explicit
from foveal._cli._main import main
from foveal._cli.bench import command
from foveal._cli.bench.cases.case import PHASES, Row
from foveal._cli.bench.cases.catalogue import CASES, select
from foveal._cli.bench.cases.fp8 import Quantising
from foveal._cli.bench.cases.host import FirstCall, WarmCall
from foveal._cli.bench.cases.memory import PeakMemory
from foveal._cli.bench.cases.sustained import Sustained
from foveal._cli.bench.cases.throughput import Throughput
from foveal._cli.bench.measuring import contenders, timing
from foveal._cli.bench.measuring.check import Reference, WrongResultError
from foveal._cli.bench.measuring.contenders import CONTENDERS, bind
from foveal._cli.bench.precompile import precompile
from foveal._cli.bench.workloads.patterns import CausalDocuments, PrefixDocuments, SharedQuestions, SinkWindow
from foveal._cli.bench.workloads.variants import (
    CausalFunction,
    DenseBias,
    Neighbourhood,
    RandomBlocks,
    RandomMask,
    RelativeBias,
    Tanh,
)
from foveal._cli.bench.workloads.workload import dense, ragged_lengths

CAUSAL = replace(dense(2, 48, 4, 2, 16, causal=True), dtype=torch.float32, device="cpu")
WORKLOADS = {
    "full": replace(CAUSAL, causal=False),
    "causal": CAUSAL,
    "deterministic": replace(CAUSAL, deterministic=True),
    "window": replace(CAUSAL, window=7),
    "wide-window": replace(CAUSAL, window=100),
    "packed": replace(CAUSAL, lengths=(5, 40, 17), packed=True),
    "packed-full": replace(CAUSAL, lengths=(5, 40, 17), packed=True, causal=False),
    "packed-with-empties": replace(CAUSAL, lengths=(5, 40, 0, 0), packed=True, hint=1),
    "dropout": replace(CAUSAL, dropout=0.1),
    "packed-dropout": replace(CAUSAL, lengths=(5, 40, 17), packed=True, dropout=0.1),
    "alibi": replace(CAUSAL, alibi=True),
    "bias": replace(CAUSAL, causal=False, variant=DenseBias()),
    "cross": replace(CAUSAL, causal=False, key_length=21),
    "narrow-values": replace(CAUSAL, causal=False, value_size=8, dropout=0.1),
}
VARIANTS = {
    str(variant): replace(CAUSAL, lengths=(256,), causal=False, variant=variant)
    for variant in (
        Neighbourhood(5),
        RandomBlocks(64, 2),
        RelativeBias(8, learned=True),
        Tanh(1.0),
        CausalFunction(),
        CausalFunction(CausalDocuments((100, 156))),
        DenseBias("QKH"),
        DenseBias("HK"),
        RandomMask(by_query=False),
    )
}
DOCUMENTS = (10, 38)
DOCUMENT_IDS = masks.ids_from_lengths(DOCUMENTS)
PATTERNS = {
    CausalDocuments(DOCUMENTS): masks.documents(lengths=DOCUMENTS, causal=True),
    SharedQuestions(DOCUMENTS): masks.shared_prompt(
        masks.ids_from_lengths([4, 2, 2, 2, 15, 7, 8, 8]) % 4, document_ids=DOCUMENT_IDS
    ),
    PrefixDocuments(DOCUMENTS): masks.prefix_lm(prefix_lengths=[4, 15], document_ids=DOCUMENT_IDS),
    SinkWindow(sinks=3, window=7): masks.sink_window(48, sink_tokens=3, window=(6, 0)),
}
MASKED = {type(pattern).__name__: replace(CAUSAL, causal=False, mask=pattern) for pattern in PATTERNS}


@pytest.fixture
def no_pauses(monkeypatch):
    monkeypatch.setattr(timing, "PAUSE_SECONDS", 0)


@pytest.fixture
def bench(monkeypatch, tmp_path, no_pauses):
    """Runs the command on two small cases; returns its exit status and the rows of its JSON."""
    for name in "causal", "packed":
        monkeypatch.setitem(CASES, f"small/{name}", Throughput(WORKLOADS[name]))

    def run(*arguments):
        status = main(["bench", *arguments, "--out", str(tmp_path)])
        return status, json.loads((tmp_path / "bench.json").read_text())["rows"]

    return run


def ignoring_the_mask(workload):
    return contenders._foveal(replace(workload, causal=False))


@pytest.mark.parametrize("name", WORKLOADS)
def test_flops_count_the_visible_pairs(name):
    workload = WORKLOADS[name]
    pairs = sum(
        not workload.causal or 0 <= query - key < (workload.window or length)
        for length in workload.lengths
        for query in range(length)
        for key in range(workload.key_length or length)
    )
    if name in ("causal", "deterministic", "dropout", "alibi"):
        pairs -= sum(workload.lengths) / 2  # dense causal counts half the diagonal
    forward, backward = (48, 128) if name == "narrow-values" else (4 * 16, 10 * 16)
    assert workload.flops("fwd") == forward * 4 * pairs
    assert workload.flops("bwd") == backward * 4 * pairs


@pytest.mark.parametrize("name", MASKED)
def test_a_mask_case_computes_and_counts_the_mask_that_it_names(name):
    workload = MASKED[name]
    expected = PATTERNS[workload.mask].to_dense()
    assert torch.equal(workload.options()["column_mask"].to_dense(), expected)
    assert workload.flops("fwd") == 4 * 16 * 4 * 2 * expected.sum()


def test_a_mask_is_converted_in_every_timed_call(monkeypatch):
    conversions, workload = [], MASKED["SinkWindow"]

    def counted(indices, *, causal):
        conversions.append(causal)
        return masks.from_flashmask(indices, causal=causal)

    monkeypatch.setattr(contenders, "from_flashmask", counted)
    call = bind(CONTENDERS["foveal"](workload), workload.inputs(), "fwd")
    call(), call()
    assert conversions == [True, True]


@pytest.mark.parametrize("mean", [256, 2048])
def test_ragged_lengths_fill_the_total_and_are_exponential(mean):
    lengths = ragged_lengths(32768, mean)
    assert sum(lengths) == 32768
    assert min(lengths) >= 16
    assert statistics.mean(lengths) == pytest.approx(16 + mean, rel=0.02)
    assert statistics.stdev(lengths) == pytest.approx(mean, rel=0.1)
    assert lengths == ragged_lengths(32768, mean)


def test_patterns_select_in_their_order_without_repeats():
    assert list(select(["feature/varlen*", "dense/*-h32x8-*", "*mean256*"])) == [
        "feature/varlen-mean256-causal",
        "feature/varlen-mean2048-causal",
        "dense/b2-s8192-h32x8-d128-causal",
    ]
    assert len(select(["dense/*"])) == len(select(["shape/*"])) == 20


def test_a_name_describes_its_workload():
    workload = CASES["dense/b4-s4096-h8x8-d256-causal"].workload
    assert (workload.shapes()[0], workload.causal) == ((4, 4096, 8, 256), True)
    assert CASES["feature/window1024"].workload.options()["window"] == (1023, 0)
    assert CASES["feature/varlen-mean256-causal"].workload.shapes()[0] == (32768, 16, 128)
    assert CASES["shape/b8-s4096x77-h10x10-d64-full"].workload.shapes()[1] == (8, 77, 10, 64)
    latent = CASES["shape/b4-s4096-h16x16-d192x128-causal"].workload
    assert [shape[-1] for shape in latent.shapes()] == [192, 192, 128, 128]


def test_without_a_gpu_the_default_is_the_cpu_group(monkeypatch):
    monkeypatch.setattr(command, "why_no_gpu", lambda: "there is none")
    assert command.choose_cases([]) == select(["cpu/*"])
    with pytest.raises(ValueError, match="feature/window1024 needs a GPU, but there is none"):
        command.choose_cases(["cpu/*", "feature/window*"])
    monkeypatch.setattr(command, "why_no_gpu", lambda: None)
    assert command.choose_cases([]).keys() == CASES.keys() - select(["cpu/*"]).keys()


def test_a_back_end_gets_only_the_cases_that_it_would_really_run(monkeypatch):
    monkeypatch.setattr(command, "why_no_gpu", lambda: None)
    elsewhere = ["cpu/*", "ring/*", "host/first-*"]
    assert command.choose_cases([], "sm80").keys() == CASES.keys() - select(elsewhere).keys()
    for pattern in elsewhere:
        with pytest.raises(ValueError, match="takes no --backend"):
            command.choose_cases([pattern], "sm80")
    with pytest.raises(ValueError, match="cannot run on --backend sm90"):
        command.choose_cases(["fp32/*"], "sm90")
    monkeypatch.setattr(command, "why_no_gpu", lambda: "the GPU is too old")
    with pytest.raises(ValueError, match="--backend was sm80, but the GPU is too old"):
        command.choose_cases([], "sm80")


def test_the_chosen_back_end_is_compiled_and_measured(monkeypatch, tmp_path):
    compiled = []
    monkeypatch.setattr(_explicit, "compile_all", lambda sources, _: compiled.extend(sources))
    precompile([replace(CAUSAL, head_size=64)], ["fwd"], "sm80")
    assert any("kernels/families/sm80/forward.cuh" in text for _, text in compiled)

    assert not command.run({"small": Throughput(CAUSAL)}, "fwd", [], tmp_path, "sm80")
    report = json.loads((tmp_path / "bench.json").read_text())
    assert report["machine"]["back end"] == "sm80"
    assert "the backend asked for is sm80" in report["rows"][0]["failures"]["foveal"]


def test_contenders_take_turns_and_get_their_median(no_pauses):
    order, seconds = [], iter([1] * 5 + [7] * 5 + [2] * 5 + [9] * 5 + [100] * 5 + [8] * 5)

    def clock(call):
        call()
        return next(seconds)

    calls = {name: lambda name=name: order.append(name) for name in "ab"}
    assert timing.time_interleaved(calls, clock) == {"a": 2, "b": 8}
    assert "".join(order) == ("a" * 6 + "b" * 6) * 3


@pytest.mark.parametrize("name", WORKLOADS | MASKED)
def test_foveal_passes_the_check_on_every_kind_of_workload(name, monkeypatch, no_pauses):
    monkeypatch.setattr("foveal._cli.bench.measuring.check.ROWS_AT_A_TIME", 20)
    rows = list(Throughput((WORKLOADS | MASKED)[name]).measure(name, PHASES, []))
    assert [(row.phase, row.failures, list(row.values)) for row in rows] == [
        ("fwd", {}, ["foveal"]),
        ("bwd", {}, ["foveal"]),
    ]
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize("phase", PHASES)
def test_the_check_notices_a_window_that_is_one_key_too_wide(phase):
    workload = replace(CAUSAL, lengths=(300,), window=128, dtype=torch.bfloat16)
    inputs = workload.inputs()
    reference = Reference(workload, inputs)
    reference.check(phase, bind(CONTENDERS["foveal"](workload), inputs, phase)())
    with pytest.raises(WrongResultError, match="is off by"):
        reference.check(phase, bind(CONTENDERS["foveal"](replace(workload, window=129)), inputs, phase)())


@pytest.mark.parametrize(("which", "name"), [(0, "dq"), (1, "dk"), (2, "dv")])
def test_the_check_covers_each_gradient_and_finds_nan_outside_its_samples(which, name):
    inputs = CAUSAL.inputs()
    reference, backward = Reference(CAUSAL, inputs), bind(CONTENDERS["sdpa"](CAUSAL), inputs, "bwd")
    grads = backward()
    grads[which][-1, 0, -1] += 1
    with pytest.raises(WrongResultError, match=f"{name} of sequence 1, key head 1"):
        reference.check("bwd", grads)
    grads = backward()
    grads[which][1, 0, 0, 0] = torch.nan
    with pytest.raises(WrongResultError, match=f"{name} is not finite"):
        reference.check("bwd", grads)


@pytest.mark.parametrize("name", ["dropout", "alibi", "bias", *MASKED, *VARIANTS])
def test_the_check_notices_an_option_that_is_ignored(name, monkeypatch, no_pauses):
    plain = {"dropout": 0.0, "alibi": False, "variant": None, "mask": None}
    monkeypatch.setitem(CONTENDERS, "foveal", lambda workload: contenders._foveal(replace(workload, **plain)))
    rows = Throughput((WORKLOADS | MASKED | VARIANTS)[name]).measure(name, PHASES, [])
    assert [row.error.partition(":")[0] for row in rows] == ["WrongResultError"] * 2


@pytest.mark.parametrize("name", VARIANTS)
def test_variants_pass_the_check_and_count_their_visible_pairs(name, no_pauses):
    workload = VARIANTS[name]
    assert [row.error for row in Throughput(workload).measure(name, PHASES, [])] == [None, None]
    if (pairs := workload.variant.visible_pairs(256)) is not None:
        positions = torch.arange(256)
        assert workload.visibility()(positions[0], positions[:, None], positions).sum() == pytest.approx(
            pairs, rel=0.005
        )


def test_the_check_notices_dropout_that_does_not_rescale(monkeypatch, no_pauses):
    attend = contenders._foveal(WORKLOADS["dropout"])
    monkeypatch.setitem(CONTENDERS, "foveal", lambda _: lambda q, k, v: 0.9 * attend(q, k, v))
    [row] = Throughput(WORKLOADS["dropout"]).measure("dropout", ["fwd"], [])
    assert "kept probabilities are scaled by 1.00" in row.error


def attention_with_torch_dropout(*, remembers_its_mask):
    def attend(q, k, v):
        def run(q, k, v):
            heads_first = (x.transpose(1, 2) for x in (q, k, v))
            sdpa = torch.nn.functional.scaled_dot_product_attention
            return sdpa(*heads_first, dropout_p=0.1, is_causal=True, enable_gqa=True).transpose(1, 2)

        return checkpoint(run, q, k, v, use_reentrant=False, preserve_rng_state=remembers_its_mask)

    return lambda _: attend


@pytest.mark.parametrize(("remembers", "failed"), [(True, []), (False, ["bwd"])])
def test_any_dropout_generator_passes_if_both_passes_use_one_mask(remembers, failed, monkeypatch, no_pauses):
    monkeypatch.setitem(CONTENDERS, "foveal", attention_with_torch_dropout(remembers_its_mask=remembers))
    rows = Throughput(WORKLOADS["dropout"]).measure("dropout", PHASES, [])
    assert [row.phase for row in rows if row.error] == failed


@pytest.mark.slow
@pytest.mark.parametrize("name", ["feature/dropout0.1-causal", "feature/dense-bias", "mask/sink-window"])
def test_precompiling_takes_a_case_with_tensor_options(name):
    assert CASES[name].workload.compile_kernels("fwd")


def test_the_ratio_is_to_cudnn_or_else_to_the_best_peer():
    values = {"foveal": 6.0, "flash": 2.0, "fa3": 12.0}
    assert Row("", "fwd", "TFLOP/s", values | {"cudnn": 4.0}).ratio() == (1.5, "cudnn")
    assert Row("", "fwd", "TFLOP/s", values).ratio() == (0.5, "fa3")
    assert Row("", "fwd", "MiB", values).ratio() == (3.0, "flash")
    assert Row("", "fwd", "ms", {"foveal": 6.0}).ratio() is None


def test_a_run_prints_its_rows_and_writes_three_reports(bench, tmp_path, capsys):
    status, rows = bench("small/*")
    assert status == 0
    assert [(row["case"], row["phase"], list(row["values"])) for row in rows] == [
        ("small/causal", "fwd", ["foveal", "sdpa"]),
        ("small/causal", "bwd", ["foveal", "sdpa"]),
        ("small/packed", "fwd", ["foveal"]),
        ("small/packed", "bwd", ["foveal"]),
    ]
    assert "packed sequences" in rows[2]["failures"]["sdpa"]
    table = [line for line in (tmp_path / "bench.md").read_text().splitlines() if line.startswith("|")]
    assert len(table) == 2 + len(rows)
    assert f"{rows[0]['values']['foveal'] / rows[0]['values']['sdpa']:.3f} sdpa" in table[2]
    assert "n/a" in table[4]
    assert "\n".join(table) in capsys.readouterr().out
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")


def test_throughput_is_flops_over_seconds(bench, monkeypatch):
    monkeypatch.setattr(
        "foveal._cli.bench.measuring.race.time_interleaved", lambda calls, _: dict.fromkeys(calls, 1e-6)
    )
    _, [row] = bench("small/causal", "--pass", "bwd", "--peers", "none")
    assert (row["phase"], row["unit"]) == ("bwd", "GFLOP/s")
    assert row["values"] == {"foveal": pytest.approx(CAUSAL.flops("bwd") / 1e3)}


def test_a_wrong_peer_is_not_timed(bench, monkeypatch):
    monkeypatch.setitem(CONTENDERS, "sdpa", ignoring_the_mask)
    status, [row] = bench("small/causal", "--pass", "fwd")
    assert (status, list(row["values"])) == (0, ["foveal"])
    assert "is off by" in row["failures"]["sdpa"]


def test_a_wrong_foveal_fails_the_run(bench, monkeypatch, capsys):
    monkeypatch.setitem(CONTENDERS, "foveal", ignoring_the_mask)
    status, rows = bench("small/*", "--pass", "fwd")
    assert (status, [row["values"] for row in rows]) == (1, [{}, {}])
    assert "error: small/packed fwd: WrongResultError" in capsys.readouterr().err


def test_an_interrupted_run_keeps_its_rows(bench, monkeypatch, tmp_path):
    def interrupted_when_packed(workload):
        if workload.packed:
            raise KeyboardInterrupt
        return contenders._foveal(workload)

    monkeypatch.setitem(CONTENDERS, "foveal", interrupted_when_packed)
    with pytest.raises(KeyboardInterrupt):
        bench("small/*")
    assert [row["case"] for row in json.loads((tmp_path / "bench.json").read_text())["rows"]] == [
        "small/causal"
    ] * 2


@pytest.mark.slow
def test_first_calls_are_timed_in_other_processes():
    forward, both = FirstCall(CAUSAL, from_disk=True).measure("first", PHASES, [])
    assert (forward.failures, both.phase) == ({}, "fwd+bwd")
    assert 0 < forward.values["foveal"] < both.values["foveal"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "changes", "peers"),
    [
        (Throughput, {}, ["cudnn", "flash", "efficient"]),
        (Throughput, {"window": 100}, ["flash"]),
        (Throughput, {"lengths": (30, 300), "packed": True}, ["flash"]),
        (Throughput, {"deterministic": True}, ["flash"]),
        (Throughput, {"dropout": 0.1}, ["cudnn", "flash", "efficient"]),
        (Throughput, {"causal": False, "variant": DenseBias()}, ["cudnn", "efficient"]),
        (PeakMemory, {}, ["flash"]),
        (lambda workload: WarmCall(workload, requires_grad=True), {}, ["sdpa"]),
    ],
    ids=["dense", "window", "packed", "deterministic", "dropout", "bias", "memory", "host"],
)
def test_gpu_cases_run_beside_their_peers(kind, changes, peers, no_pauses):
    rows = list(
        kind(replace(dense(2, 256, 2, 2, 128, causal=True), **changes)).measure("small", PHASES, peers)
    )
    assert [(row.failures, list(row.values)) for row in rows] == [({}, ["foveal", *peers])] * 2
    assert all(value > 0 for row in rows for value in row.values.values())


@pytest.mark.gpu
def test_the_device_clock_retries_a_call_that_the_gpu_waited_for(monkeypatch):
    monkeypatch.setattr(timing, "SLEEP_CYCLES", (1, 1, 1))
    calls = []
    timing.device_seconds(lambda: calls.append(torch.cuda.synchronize()))
    assert len(calls) == 3


@pytest.mark.parametrize("attends", [False, True])
def test_quantising_is_checked_before_it_is_timed(attends, monkeypatch):
    case = Quantising(replace(dense(1, 200, 2, 2, 64, causal=True), device="cpu"), attends)
    (row,) = case.measure("name", ["fwd"], [])
    assert (len(row.values), row.failures) == (1 + attends, {})
    quantise = foveal.quantise
    monkeypatch.setattr(foveal, "quantise", lambda q, k, v: quantise(q, k.flip(1), v))
    (row,) = case.measure("name", ["fwd"], [])
    assert "k is off" in row.error


def test_peaked_scores_spread_wider_and_favour_the_first_key():
    q, k, *_ = replace(dense(2, 500, 4, 4, 64, causal=True), peaked=True, device="cpu").inputs()
    scores = torch.einsum("bihd,bjhd->bhij", q.float(), k.float()) / 8
    assert scores[..., 0].mean() == pytest.approx(16, abs=0.3)
    assert scores[..., 1:].std() == pytest.approx(4, abs=0.2)


def test_a_sustained_case_counts_both_passes(monkeypatch):
    workload = replace(dense(1, 100, 2, 2, 16, causal=True), device="cpu")
    (row,) = Sustained(workload, 0.01).measure("name", PHASES, [])
    assert (row.phase, row.failures) == ("both", {})
    assert not list(Sustained(workload).measure("name", ["fwd"], []))
    monkeypatch.setattr(Sustained, "_seconds_per_call", lambda self, call: 1e-9)
    (row,) = Sustained(workload).measure("name", PHASES, [])
    assert row.values["foveal"] == pytest.approx(3.5 * workload.flops("fwd"))
