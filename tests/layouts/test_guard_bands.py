"""One call of the soak's kind, so that a pass that gains a result cannot leave the guards behind."""

from support.backends import BF16, CPU, on
from support.cases import check
from support.features import Bias, with_biases, with_sinks
from support.guards import guard_bands


@on(CPU.but(dtype=BF16))
def test_both_passes_write_only_their_results(backend):
    case = with_sinks(with_biases(backend.case((2, 9), (2, 11)), [Bias(), Bias("1K")], ["1H", "11"]))
    with guard_bands():
        check(case)
