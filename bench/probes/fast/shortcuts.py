"""Try a CPU's shortcuts on a few examples, since a model may not bear them."""

from collections.abc import Collection

from bench.probes.binding import calls_back
from bench.probes.examples import Block
from bench.probes.fast.kernels import CHANNELS_LAST, Replacing
from bench.probes.objective import Objective
from bench.probes.traits import LARGE

LEAST_BYTES = 2**23  # of activations: on fewer, the trial costs more than it can save


def cpu_shortcuts(objective: Objective, block: Block, calls: Collection[str], example_bytes: int) -> tuple[bool, bool]:
    """`Traits.channels_last` and `Traits.threaded`. `calls` names the functions of a forward pass."""
    worthwhile = len(objective.examples) * example_bytes >= LEAST_BYTES and objective.layout.dimension <= LARGE
    if objective.device.type != "cpu" or not worthwhile:
        return False, False
    chunk = objective.read(block)
    with objective.evaluating(chunk) as result:
        threaded = "register_hook" not in calls and not calls_back(result.loss)  # Python need not be safe in threads
        if "conv2d" not in calls:
            return False, threaded
        usual = result.gradient()
    try:
        with objective.evaluating(chunk, Replacing(CHANNELS_LAST)) as result:
            found = result.gradient()
    except RuntimeError:  # as from x.view(len(x), -1)
        return False, threaded
    return bool((found - usual).norm() <= 1e-3 * usual.norm()), threaded
