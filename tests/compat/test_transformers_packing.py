"""Each packed document must come out as it does alone under eager attention, and nothing else may be cut."""

import itertools
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import foveal
from support.backends import BF16, gpu_only

transformers = pytest.importorskip("transformers")

from support import architectures  # noqa: E402
from support.language_models import (  # noqa: E402
    LENGTH,
    RANDOM_MODELS,
    SMALL,
    assert_near,
    check_against_eager,
    patient,
    random_model,
    tokens,
    with_implementation,
)

# The lengths of each row's documents. A negative one is padding.
LAYOUTS = {
    "one row": [[9, 1, 10]],
    "rows": [[9, 1, 10], [20], [1, 1, 11, 7]],
    "padding": [[7, 9, -4], [-3, 10, 7], [6, -5, 9]],
}
IMAGE = 60
CACHE = "cache" if architectures.takes(transformers.LlamaModel, "cache") else "past_key_values"


@dataclass
class Batch:
    rows: list
    first_position: int = 0
    device: str = "cpu"

    def __post_init__(self):
        def table(values):
            return torch.tensor(
                [[x for n in row for x in values(n)] for row in self.rows], device=self.device
            )

        self.real = table(lambda n: [n > 0] * abs(n))
        self.positions = table(lambda n: range(self.first_position, self.first_position + n) or [0] * -n)
        generator = torch.Generator().manual_seed(0)
        self.ids = torch.randint(4, 50, self.real.shape, generator=generator).to(self.device)

    def inputs(self):
        inputs = {"input_ids": self.ids, "position_ids": self.positions}
        return inputs if self.real.all() else inputs | {"attention_mask": self.real.long()}

    def boundaries(self, with_padding=True):
        lengths = [abs(n) for row in self.rows for n in row if n > 0 or with_padding]
        starts = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=self.device)
        return {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts.clone(), "max_length_q": max(lengths)}

    def alone(self, model, **per_token):
        """The outputs at the real tokens, from one eager call a document."""
        lengths = [n for row in self.rows for n in row if n > 0]
        inputs = {"input_ids": self.ids, "position_ids": self.positions, **per_token}
        documents = zip(*(x[self.real].split(lengths) for x in inputs.values()), strict=True)
        calls = [{name: x[None] for name, x in zip(inputs, values, strict=True)} for values in documents]
        return with_implementation("eager", model, lambda model: torch.cat([model(**x)[0][0] for x in calls]))

    def check(self, model, per_token=None, wrap=lambda model: model, **more):
        """Outputs and gradients."""
        per_token = per_token or {}
        expected = with_gradients(model, self.alone(model, **per_token))
        model.set_attn_implementation("foveal")
        out = wrap(model)(**self.inputs(), **per_token, **more)[0]
        assert_near(with_gradients(model, out[self.real]), expected)


def with_gradients(model, out):
    model.zero_grad()
    out.sin().sum().backward()
    return out.detach(), torch.cat([x.grad.flatten() for x in model.parameters() if x.grad is not None])


def built(kind, **settings):
    if kind == "modernbert":
        del settings["head_dim"]
    torch.manual_seed(0)
    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **settings)).eval()


def with_images(kind):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    text = SMALL | {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}
    text = text if kind == "gemma3" else dict(SMALL)
    return built(kind, text_config=text, vision_config=vision | {"image_size": 32, "patch_size": 16})


def compiled(model):
    torch.compiler.reset()
    return torch.compile(model, fullgraph=True, backend="eager")


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("boundaries", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", ["llama", "gemma2", "llama4_text"])
def test_decoders(kind, layout, boundaries, use_cache):
    """Llama 4 has chunks, and gives its positions only to the mask builder."""
    batch = Batch(LAYOUTS[layout])
    batch.check(random_model(kind), use_cache=use_cache, **batch.boundaries() if boundaries else {})


@patient
@pytest.mark.parametrize("marks", ["positions", "boundaries", "both"])
@pytest.mark.parametrize("layout", ["rows", "padding"])
def test_each_back_end(backend, layout, marks):
    """In float32, which has no backward on sm90. Rotary attention does not mind where positions start."""
    model, batch = random_model("gemma2").to(backend.device), Batch(LAYOUTS[layout], device=backend.device)
    inputs = batch.inputs() | ({} if marks == "positions" else batch.boundaries())
    if marks == "boundaries":
        del inputs["position_ids"]
    with torch.no_grad():
        out = with_implementation("foveal", model, lambda model: model(**inputs).logits)
        assert_near([out[batch.real]], [batch.alone(model)])


@patient
@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_no_gradient_reaches_another_document(backend, compiles):
    model, batch = (
        random_model("gemma2").to(backend.device, BF16),
        Batch(LAYOUTS["padding"], device=backend.device),
    )
    model.set_attn_implementation("foveal")
    inputs = batch.inputs()
    states = model.get_input_embeddings()(inputs.pop("input_ids")).detach().requires_grad_()
    (compiled(model) if compiles else model)(inputs_embeds=states, **inputs).logits[1, 13:].sum().backward()
    assert states.grad.any(-1).nonzero().tolist() == [[1, token] for token in range(13, 20)]


@patient
@gpu_only
def test_a_captured_graph_follows_new_positions(backend):
    model = random_model("mistral").to(backend.device).requires_grad_(False)
    first, second = (Batch(rows, device=backend.device) for rows in ([[20], [20]], [[9, 11], [5, 15]]))
    expected, inputs, graph = second.alone(model), first.inputs(), torch.cuda.CUDAGraph()
    model.set_attn_implementation("foveal")
    # Both kinds of kernel are compiled before the capture.
    model(**inputs, use_cache=False)
    model(**second.inputs(), use_cache=False)
    with torch.cuda.graph(graph):
        out = model(**inputs, use_cache=False).logits
    first.positions.copy_(second.positions)
    graph.replay()
    assert_near([out.flatten(0, 1)], [expected])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", ["roberta", "llama"])
def test_positions_from_two(kind, layout):
    Batch(LAYOUTS[layout], first_position=2).check(built(kind, **SMALL))


def test_one_row_of_positions_serves_the_batch():
    batch = Batch([[9, 11]] * 3)
    batch.check(
        random_model("llama"),
        wrap=lambda model: lambda input_ids, position_ids: model(input_ids, position_ids=position_ids[:1]),
    )


@pytest.mark.parametrize("with_padding", [False, True])
@pytest.mark.parametrize("kind", ["mistral", "llama4_text", "modernbert", "doge"])
def test_boundaries_alone(kind, with_padding):
    """Doge makes a dense mask."""
    batch, model = (
        Batch(LAYOUTS["padding"]),
        built(kind, **SMALL | {"eos_token_id": 2} | RANDOM_MODELS.get(kind, {})),
    )
    inputs = {"input_ids": batch.ids, "attention_mask": batch.real.long(), **batch.boundaries(with_padding)}
    out = with_implementation("foveal", model, lambda model: model(**inputs)[0])
    assert_near([out[batch.real]], [batch.alone(model)])


@pytest.mark.parametrize("boundaries", [False, True])
@pytest.mark.parametrize("layout", ["rows", "padding"])
@pytest.mark.parametrize("kind", ["llama", "gemma2", "llama4_text"])
def test_a_static_cache(kind, layout, boundaries):
    batch, model = Batch(LAYOUTS[layout]), random_model(kind).requires_grad_(False)
    cache = transformers.StaticCache(config=model.config, max_cache_len=32)
    inputs = batch.inputs() | (batch.boundaries() if boundaries else {}) | {CACHE: cache}
    out = with_implementation("foveal", model, lambda model: model(**inputs).logits)
    assert_near([out[batch.real]], [batch.alone(model)])


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_cached_keys_belong_to_the_first_document(kind, static):
    batch, model = Batch([[12, 8], [9, 2, 9]]), random_model(kind).requires_grad_(False)
    cache = (
        transformers.StaticCache(model.config, 32)
        if static
        else transformers.DynamicCache(config=model.config)
    )

    def in_two_calls(model):
        calls = [
            {name: x[:, part] for name, x in batch.inputs().items()} for part in (slice(8), slice(8, 20))
        ]
        return torch.cat([model(**inputs, **{CACHE: cache}).logits for inputs in calls], 1)

    assert_near([with_implementation("foveal", model, in_two_calls)[batch.real]], [batch.alone(model)])


@pytest.mark.parametrize("with_positions", [False, True])
def test_key_boundaries_go_on_from_a_cache_of_several_documents(with_positions):
    batch, model = Batch([[5, 9, 6]]), random_model("llama").requires_grad_(False)
    inputs = batch.inputs() if with_positions else {"input_ids": batch.ids}
    cache = transformers.DynamicCache()

    def in_two_calls(model):
        outs = []
        for part, starts_q, starts_k in (
            (slice(8), [0, 5, 8], [0, 5, 8]),
            (slice(8, 20), [0, 0, 6, 12], [0, 5, 14, 20]),
        ):
            marks = {
                "cu_seq_lens_q": torch.tensor(starts_q),
                "cu_seq_lens_k": torch.tensor(starts_k),
                CACHE: cache,
            }
            outs.append(model(**{name: x[:, part] for name, x in inputs.items()}, **marks).logits[0])
        return torch.cat(outs)

    assert_near([with_implementation("foveal", model, in_two_calls)], [batch.alone(model)])


def image_spans(batch, kind):
    """Some end one document and start the next. PaliGemma's two-way prefix has the type 0."""
    if kind == "paligemma":
        return {"token_type_ids": (batch.positions >= 3).long()}
    return {"token_type_ids": ((batch.positions < 2) | (batch.positions > 3)).long()}


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("layout", ["rows", "padding"])
@pytest.mark.parametrize("kind", ["gemma3", "paligemma"])
def test_two_way_spans(kind, layout, use_cache):
    batch = Batch(LAYOUTS[layout])
    batch.check(with_images(kind), image_spans(batch, kind), use_cache=use_cache)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("layout", ["rows", "padding"])
@pytest.mark.parametrize("kind", ["gpt2", "roberta"])
def test_checkpoints_that_copy_the_mask(kind, layout, reentrant):
    model = built(kind, **SMALL, use_cache=False)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for layer in model.modules():
        layer.training = isinstance(layer, transformers.GradientCheckpointingLayer)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x):
        Batch(LAYOUTS[layout], first_position=2).check(model)


def test_an_encoder_decoder():
    sizes = {"vocab_size": 64, "d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    batch, config = Batch([[9, 11], [4, 16]]), transformers.T5Config(**sizes)
    eager, ours = (architectures.build(transformers.T5Model, config, name) for name in ("eager", "foveal"))
    documents = batch.ids.flatten().split([9, 11, 4, 16])
    expected = torch.cat([eager(x[None], decoder_input_ids=x[None] + 1)[0][0] for x in documents])
    out = ours(batch.ids, decoder_input_ids=batch.ids + 1, **batch.boundaries())[0]
    assert_near([out.flatten(0, 1)], [expected])
    with pytest.raises(ValueError, match="cu_seq_lens_q must end at the number of tokens"):
        ours(batch.ids, decoder_input_ids=batch.ids[:, :12], **batch.boundaries())


class Watch(TorchDispatchMode):
    """Counts the searches for documents and the reads of a value, and finds the largest tensor."""

    def __init__(self):
        super().__init__()
        self.operations = self.largest = 0

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        result = operation(*arguments, **keywords or {})
        if torch.is_tensor(result):
            self.largest = max(self.largest, result.numel())
        self.operations += operation in (
            torch.ops.aten.searchsorted.Tensor,
            torch.ops.aten._local_scalar_dense.default,
        )
        return result

    def around(self, function):
        def run(*arguments, **keywords):
            with self:
                return function(*arguments, **keywords)

        return run

    def compiled(self, model):
        torch.compiler.reset()
        return torch.compile(model, fullgraph=True, backend=lambda graph, _: self.around(graph))


@pytest.mark.parametrize("layout", ["unpacked", "rows", "padding"])
@pytest.mark.parametrize("kind", ["llama", "mistral", "roberta"])
def test_documents_are_worked_out_once_whatever_the_depth(kind, layout):
    batch, counts = Batch(LAYOUTS.get(layout, [[20]]), first_position=2), []
    for layers in 1, 3:
        model = built(kind, **SMALL | {"num_hidden_layers": layers})
        model.set_attn_implementation("foveal")
        with Watch() as watch:
            model(**batch.inputs())
        counts.append(watch.operations)
    assert 0 < counts[0] == counts[1]


@pytest.mark.parametrize("kind", ["llama", "roberta"])
def test_an_unpacked_batch_needs_no_mask(kind):
    with mock.patch.object(foveal, "attention", wraps=foveal.attention) as spy:
        model = built(kind, **SMALL)
        model.set_attn_implementation("foveal")
        model(**Batch([[20], [20]]).inputs())
    assert spy.call_args.kwargs.keys().isdisjoint({"column_mask", "mask", "bias"})


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("kind", ["llama", "gemma2", "llama4_text", "gemma3", "roberta"])
def test_memory_is_linear(kind, use_cache, compiles):
    batch = Batch([[200, 300]], first_position=2)
    model = with_images(kind) if kind == "gemma3" else built(kind, **SMALL | RANDOM_MODELS.get(kind, {}))
    spans, watch = image_spans(batch, kind) if kind == "gemma3" else {}, Watch()
    batch.check(model, spans, wrap=watch.compiled if compiles else watch.around, use_cache=use_cache)
    assert 500 < watch.largest < 500 * 500


@pytest.mark.slow
@pytest.mark.parametrize("with_mask", [False, True])
def test_compiled_training_on_unpacked_rows_has_no_dense_mask(with_mask):
    """Under torch.compile, transformers cannot see that its own positions are one document."""
    batch, model, watch = Batch([[500]]), random_model("llama").train(), Watch()
    expected = with_gradients(model, batch.alone(model))
    model.set_attn_implementation("foveal")
    mask = batch.real.long() if with_mask else None
    out = watch.compiled(model)(batch.ids, attention_mask=mask, use_cache=False).logits[0]
    assert_near(with_gradients(model, out), expected)
    assert 500 < watch.largest < 500 * 500


@pytest.mark.slow
@pytest.mark.parametrize("case", ["padding", "boundaries", "padding and boundaries", "spans"])
def test_torch_compile(case):
    batch = Batch(LAYOUTS["padding" if "padding" in case else "rows"])
    if case == "spans":
        batch.check(with_images("paligemma"), image_spans(batch, "paligemma"), wrap=compiled)
    else:
        batch.check(
            random_model("gemma2"), wrap=compiled, **batch.boundaries() if "boundaries" in case else {}
        )


@pytest.mark.slow
def test_compiled_layers_and_checkpoints():
    batch, model = Batch(LAYOUTS["rows"]), random_model("mistral").train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    # The layers of transformers 5.27 set and restore a global, whichever attention they use.
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        batch.check(model, wrap=compiled, use_cache=False, **batch.boundaries())

    def by_layer(model):
        for layer in model.model.layers:
            layer.compile(fullgraph=True, backend="eager")
        return model

    batch.check(random_model("mistral"), wrap=by_layer)


@pytest.mark.slow
def test_new_lengths_and_layouts_need_no_new_graph():
    model, graphs = random_model("mistral"), []
    torch.compiler.reset()
    traced = torch.compile(model, fullgraph=True, dynamic=True, backend=lambda x, _: graphs.append(x) or x)
    for rows in [[9, 11], [20]], [[30], [30], [30]], [[3, 4, 10], [16, 1]]:
        Batch(rows).check(model, wrap=lambda _: traced, use_cache=False)
    assert len(graphs) == 1


@pytest.mark.parametrize(
    "positions",
    [torch.arange(LENGTH) * 3, torch.tensor([*range(10), *[10] * 5, *range(11, 16)])],
    ids=["skips", "repeats"],
)
@pytest.mark.parametrize("padding", [None, "left"])
def test_positions_that_never_fall_are_one_document(positions, padding):
    check_against_eager(random_model("llama"), position_ids=positions[None], **tokens(padding))


@pytest.mark.parametrize("filler", [0, 1])
@pytest.mark.parametrize("padding", ["left", "right", "middle"])
@pytest.mark.parametrize("kind", ["llama", "roberta"])
def test_the_positions_of_padding_start_no_document(kind, padding, filler):
    inputs = tokens(padding)
    positions = (inputs["attention_mask"].cumsum(1) - 1).where(inputs["attention_mask"].bool(), filler)
    check_against_eager(built(kind, **SMALL), position_ids=positions, **inputs)


@pytest.mark.parametrize("kind", ["llama", "doge"])
def test_a_users_tree_is_not_cut(kind):
    """Two answers to one prompt of 8 tokens. All of Doge's masks are dense."""
    visible = torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril()
    visible[14:, 8:14] = False
    mask = torch.where(visible, 0, torch.finfo(torch.float32).min).expand(2, 1, -1, -1)
    positions = torch.tensor([[*range(14), *range(8, 14)]])
    inputs = {"input_ids": tokens()["input_ids"], "attention_mask": mask, "position_ids": positions}
    check_against_eager(built(kind, **SMALL), **inputs)


@pytest.mark.parametrize("kind", ["bert", "gpt2"])
def test_each_document_sees_all_the_states_that_it_crosses_to(kind):
    """There are as many states as tokens."""
    batch, model = Batch([[9, 11]]), built(kind, **SMALL, is_decoder=True, add_cross_attention=True)
    states = torch.randn(1, LENGTH, 64)
    model.register_forward_pre_hook(
        lambda _, arguments, keywords: (arguments, keywords | {"encoder_hidden_states": states}),
        with_kwargs=True,
    )
    batch.check(model)


@pytest.mark.parametrize("marks", ["boundaries", "positions"])
@pytest.mark.parametrize("kind", ["vit", "clip_vision_model"])
def test_an_image_encoder_ignores_the_marks_of_a_text_as_long(kind, marks):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model, batch = built(kind, **sizes, image_size=8, patch_size=2), Batch([[9, 8]])
    marks = batch.boundaries() if marks == "boundaries" else {"position_ids": batch.positions}
    check_against_eager(model, pixel_values=torch.randn(1, 3, 8, 8), **marks)


@pytest.mark.parametrize("lengths", [[7, 9], [7, 5]], ids=["as long as the image", "shorter"])
def test_a_packed_row_with_an_image(lengths):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    text = {name: x for name, x in SMALL.items() if name != "head_dim"} | {"rope_parameters": rope}
    vision = {"depth": 2, "embed_dim": 32, "hidden_size": 64, "num_heads": 2, "patch_size": 2}
    config = transformers.Qwen2VLConfig(text_config=text, vision_config=vision, image_token_id=IMAGE)
    eager, ours = (architectures.build(transformers.Qwen2VLModel, config, x) for x in ("eager", "foveal"))
    batch, image = (
        Batch([lengths]),
        {"pixel_values": torch.randn(16, 24), "image_grid_thw": torch.tensor([[1, 4, 4]])},
    )
    batch.ids[0, 1:5] = IMAGE
    # The image's columns fall back at each of its rows.
    positions = batch.positions.repeat(3, 1, 1)
    positions[:, 0, 1:5] = torch.tensor([[1, 1, 1, 1], [1, 1, 2, 2], [1, 2, 1, 2]])
    first = eager(batch.ids[:, :7], position_ids=positions[..., :7], **image)[0]
    expected = torch.cat((first, eager(batch.ids[:, 7:], position_ids=positions[..., 7:])[0]), 1)
    for marks in (
        {"position_ids": positions, **batch.boundaries()},
        {"position_ids": torch.cat((batch.positions[None], positions))},
    ):
        assert_near([ours(batch.ids, **marks, **image)[0]], [expected])


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_boundaries_that_do_not_fit_are_refused(kind):
    model, ids = random_model(kind), tokens()["input_ids"]
    model.set_attn_implementation("foveal")
    one_row, both_rows = torch.tensor([0, 9, 20]), torch.tensor([0, 20, 40])
    with pytest.raises(ValueError, match=r"cu_seq_lens_q must end at the number of tokens.*found 20"):
        model(ids, cu_seq_lens_q=one_row)
    with pytest.raises(ValueError, match=r"cu_seq_lens_k must end at the number of tokens.*found 20"):
        model(ids, cu_seq_lens_q=both_rows, cu_seq_lens_k=one_row)
