"""Every architecture of the installed transformers against eager attention, plain and packed.

The exceptions are read from docs/transformers.md, so that it has to name each one.
"""

import inspect
import re
from pathlib import Path

import pytest
import torch

transformers = pytest.importorskip("transformers")

from transformers.models.auto import modeling_auto  # noqa: E402

from foveal.compat.transformers import _attention, _models, register  # noqa: E402
from support import architectures  # noqa: E402
from support.architectures import takes  # noqa: E402
from support.batching import assert_greedy, generate_batch  # noqa: E402
from support.transformers_guide import named_in_the_guide  # noqa: E402
from support.waits import waits  # noqa: E402

register()
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

REFUSAL = "by sinks, which foveal does not apply|does not use transformers' attention interface"

IDS = torch.randint(4, 50, (2, 13), generator=torch.Generator().manual_seed(0))
# Each padded query still has a real key in its window of 4.
REAL = torch.arange(13) < torch.tensor([[10], [13]])
DOCUMENTS = slice(6), slice(6, 13)
# RoBERTa counts from 2.
POSITIONS = torch.tensor([[*range(2, 8), *range(2, 9)]] * 2)
BOUNDARIES = torch.tensor([0, 6, 13, 19, 26], dtype=torch.int32)
SOUNDS = "input_values", "input_features"
# Any other language model must be built. These have many tied sizes, or take more than a row of tokens.
NOT_SHRUNK = "blt", "dots3_note", "gemma4_assistant", "gemma4_unified_assistant", "musicgen", "qwen4_exp"


def is_named(model_type, row):
    """A name also stands for the model's text part."""
    return not {model_type, re.sub("_text(_model)?$", "", model_type)}.isdisjoint(named_in_the_guide(row))


def is_language_model(model_type):
    return model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


def run_on_sound(model, padded=False):
    """Two rows of random samples or frames. Whisper and its like take one length, and so no padding."""
    torch.manual_seed(0)
    config = getattr(model.config, "encoder_config", model.config)
    bins = getattr(config, "num_mel_bins", None) or getattr(config, "feature_projection_input_dim", 80)
    if hasattr(config, "max_source_positions") and hasattr(config, "num_mel_bins"):
        sound, padded = torch.randn(2, bins, 2 * config.max_source_positions), False
    else:
        sound = torch.randn((2, 8000) if model.main_input_name == "input_values" else (2, 64, bins))
    inputs = {model.main_input_name: sound}
    if padded and takes(model, "attention_mask"):
        inputs["attention_mask"] = torch.ones(sound.shape[:2], dtype=torch.int64)
        inputs["attention_mask"][0, sound.shape[1] * 3 // 4 :] = 0
    if takes(model, "decoder_input_ids"):
        inputs["decoder_input_ids"] = IDS
    return model(**inputs)[0].float()


def run(model, ids, **inputs):
    """The states of the text, or of the image or sound if the model takes no text."""
    if model.main_input_name in SOUNDS:
        return run_on_sound(model)
    torch.manual_seed(0)
    is_dual = hasattr(model, "get_text_features") and takes(model, "pixel_values")
    if is_dual or not takes(model, "input_ids"):
        size = getattr(getattr(model.config, "vision_config", model.config), "image_size", 64)
        inputs["pixel_values"] = torch.randn(1, 3, *((size, size) if isinstance(size, int) else size))
    if not takes(model, "input_ids"):
        return model(**inputs)[0]
    if takes(model, "decoder_input_ids"):
        inputs["decoder_input_ids"] = ids
    out = model(input_ids=ids, **inputs)
    return out.text_model_output[0] if is_dual else out[0]


def check_runs(model):
    assert run(model, IDS).isfinite().all()
    if model.main_input_name in SOUNDS:
        assert run_on_sound(model, padded=True).isfinite().all()
    elif takes(model, "input_ids"):
        assert run(model, IDS, attention_mask=REAL.long()).shape[:2] == IDS.shape


def tiny_model(model_type):
    """The class, its configuration and its eager model, or why there is none."""
    try:
        kind = architectures.model_class(model_type)
        if not architectures.uses_the_interface(kind):
            return "it does not use the attention interface"
        if not takes(kind, "input_ids") and kind.main_input_name not in ("pixel_values", *SOUNDS):
            return "it takes no text, image or sound"
    except (AttributeError, ImportError, KeyError) as error:
        return f"it cannot be imported: {error}"
    for part in filter(None, (kind, architectures.text_part(kind))):
        try:
            return part, *architectures.tiny(part, check_runs)
        except LookupError as error:
            reason = f"no tiny one runs with eager attention: {error}"
    return reason


def assert_near(result, expected):
    assert result.shape == expected.shape
    assert (result - expected).norm() <= 1e-4 * expected.norm()


def check_apart(ours, **marks):
    """Neither document changes with the other's tokens."""
    packed = run(ours, IDS, **marks)
    for changed, kept in DOCUMENTS, DOCUMENTS[::-1]:
        others = IDS.clone()
        others[:, changed] += 1
        assert_near(run(ours, others, **marks)[:, kept], packed[:, kept])
    return packed


def check_packed(ours, eager, **marks):
    packed = check_apart(ours, **marks)
    # A model that takes no positions counts on through the row.
    if takes(ours, "position_ids"):
        alone = [run(eager, IDS[:, part], position_ids=POSITIONS[:, part].clone()) for part in DOCUMENTS]
        assert_near(packed, torch.cat(alone, 1))


def check_packed_for_an_indexer(ours, eager):
    ids, positions = IDS[:1], POSITIONS[:1]
    boundaries = dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), BOUNDARIES[:3])
    alone = [run(eager, ids[:, part], position_ids=positions[:, part]) for part in DOCUMENTS]
    assert_near(run(ours, ids, position_ids=positions, **boundaries), torch.cat(alone, 1))


def check_waits(ours):
    """foveal's own, in a decoder. An encoder-decoder has three masks, and an encoder may wait twice."""
    if not _models.has_source(ours.config) and not hasattr(ours.config, "is_decoder"):
        with waits() as found:
            run(ours, IDS, attention_mask=torch.ones_like(IDS))
        assert sum(name.startswith("foveal.") for name in found) <= 1, found


@pytest.mark.parametrize("model_type", architectures.model_types())
def test_an_architecture(model_type):
    if isinstance(found := tiny_model(model_type), str):
        if found.startswith("no tiny") and is_language_model(model_type):
            assert model_type.startswith(NOT_SHRUNK), found
        pytest.skip(found)
    kind, config, eager = found
    try:
        ours = architectures.build(kind, config, "foveal")
        plain = run(ours, IDS)
    except ValueError as error:
        assert re.search(REFUSAL, str(error))
        return
    # In transformers 5.17, eager Moshi forgets to be causal when it has no attention_mask.
    assert_near(plain, run(eager, IDS, **{"attention_mask": IDS > 0} if model_type == "moshi" else {}))
    if kind.main_input_name in SOUNDS:
        assert_near(*(run_on_sound(model, padded=True) for model in (ours, eager)))
        return
    if not takes(kind, "input_ids"):
        return
    assert_near(*(run(model, IDS, attention_mask=REAL.long())[REAL] for model in (ours, eager)))

    if is_language_model(model_type):
        check_waits(ours)

    if is_named(model_type, "Recurrent") or is_named(model_type, "Layers that get no boundaries"):
        return
    if is_named(model_type, "An indexer"):
        check_packed_for_an_indexer(ours, eager)
        return
    boundaries = {"cu_seq_lens_q": BOUNDARIES, "cu_seq_lens_k": BOUNDARIES}
    check_packed(ours, eager, position_ids=POSITIONS, **boundaries)
    if not is_named(model_type, "`cu_seq_lens_q` goes nowhere"):
        check_apart(ours, **boundaries)
    if is_named(model_type, "Only a fourth row"):
        check_packed(ours, eager, position_ids=POSITIONS.expand(4, -1, -1))
    elif not is_named(model_type, "`position_ids` goes nowhere"):
        check_packed(ours, eager, position_ids=POSITIONS)
        if is_language_model(model_type):
            more = boundaries if is_named(model_type, "With `is_causal=False`") else {}
            check_apart(ours, position_ids=POSITIONS, is_causal=False, **more)


@pytest.mark.parametrize(
    "model_type",
    ["bart", "bert", "clip", "gemma3", "gpt2", "jamba", "llama", "llama4", "qwen2_vl", "t5", "vit"],
)
def test_the_sweep_reaches_each_kind_of_model(model_type):
    """It skips what it cannot build, and so could come to test nothing."""
    assert not isinstance(found := tiny_model(model_type), str), found


def test_each_keyword_that_a_model_passes_is_applied_or_refused():
    """This also covers the models that the sweep cannot build."""
    passed = set()
    for path in Path(transformers.__file__).parent.glob("models/*/modeling_*.py"):
        for indent, call in re.findall(
            r"\n( +)[\w, =]*attention_interface\(((?:\n\1 .*)+)", path.read_text()
        ):
            passed.update(re.findall(rf"\n{indent}    (\w+)=", call))
    known = {*inspect.signature(_attention.attention).parameters, *_models.attention_keywords(object)}
    assert {"scaling", "s_aux", "indices"} <= passed <= known


@pytest.mark.parametrize("model_type", sorted(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
def test_continuous_batching_is_right_or_fails(model_type):
    """transformers itself cannot run many models so, and raises errors of every kind."""
    kind = getattr(transformers, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type])
    try:
        if not architectures.uses_the_interface(kind):
            pytest.skip("it does not use the attention interface")
        config, eager = architectures.tiny(kind, lambda model: model(IDS))
        results = generate_batch(architectures.build(kind, config, "foveal"))
        if errors := [result.error for result in results if result.error]:
            raise RuntimeError(errors[0])
    except Exception as error:
        assert not is_named(model_type, "Continuous batching runs"), error
        pytest.skip(f"it fails: {error}")
    assert_greedy(eager, results)
