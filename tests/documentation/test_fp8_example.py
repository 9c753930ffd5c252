"""examples/fp8_accuracy.py finds that `quantise` moves a model less than a scale for each head does."""

import runpy
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_predictions_move_less(capsys):
    pytest.importorskip("transformers")
    runpy.run_path(str(Path(__file__).parents[2] / "examples/fp8_accuracy.py"))["main"]()
    *_, perplexities, divergences = (line.split()[1:] for line in capsys.readouterr().out.splitlines())
    assert float(perplexities[2]) < 1.03 * float(perplexities[0])
    assert 0 < float(divergences[2]) < 0.8 * float(divergences[1])
