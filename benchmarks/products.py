"""A block of Hessian-vector products, beside curvlinops. Our time includes a share of linearising."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from bench.engine.assembly import build_task
from bench.engine.task import Task
from bench.probes.hessian import Hessian
from bench.probes.isolation import unfused_attention
from benchmarks.setting import WORKLOADS, Row, Setting

EXAMPLES = {"MLP": (256, 1024), "CNN": (256, 1024), "GPT": (64, 1024)}  # the defaults on a CPU, and on a GPU
BLOCK = 12
BLOCKS_AT_A_POINT = 13  # the fewest that a measurement of L takes


def rows(setting: Setting) -> Iterator[Row]:
    for name, counts in EXAMPLES.items():
        if setting.wants(f"products, {name}"):
            yield _row(setting, name, counts[setting.gpu])


def _row(setting: Setting, name: str, count: int) -> Row:
    task = build_task(setting.settings(f"{WORKLOADS[name]} data.subset={count}"), setting.device)
    objective = task.objective
    vectors = torch.randn(BLOCK, objective.layout.dimension, device=setting.device)

    def ours() -> None:
        hessian = Hessian(objective)
        with hessian.lanes.narrowed():
            for _ in range(BLOCKS_AT_A_POINT):
                hessian(vectors)

    with objective.isolated(), torch.compiler.set_stance("default"):
        rivals = {f"chunks of {count // n}": _curvlinops(task, vectors, count // n) for n in (1, 2, 4, 8)}
        try:
            compiled = _curvlinops(task, vectors, count, compiled=True)
            note = f"curvlinops compiles in {setting.seconds(compiled):.0f} s"
            rivals["compiled"] = compiled
        except RuntimeError as error:
            note = f"curvlinops does not compile: {type(error).__name__}"
        best = min(zip(setting.race(*rivals.values(), repeats=3), rivals, strict=True))[1]
        times = setting.race(ours, lambda: [rivals[best]() for _ in range(BLOCKS_AT_A_POINT)], repeats=3)
    own, theirs = (seconds / BLOCKS_AT_A_POINT for seconds in times)
    return Row(f"{BLOCK} products, {name}, {count:,} examples", own, f"curvlinops, {best}", theirs, "ms", note)


def _curvlinops(task: Task, vectors: Tensor, chunk: int, compiled: bool = False) -> Callable[[], Tensor]:
    from curvlinops import HessianLinearOperator

    inputs, targets = task.problem.train
    data = [(x, y.flatten()) for x, y in zip(inputs.split(chunk), targets.split(chunk), strict=True)]
    model, columns = nn.Sequential(task.model, nn.Flatten(0, -2)), vectors.T.contiguous()
    operator = HessianLinearOperator(
        model, nn.CrossEntropyLoss(), [*model.parameters()], data, check_deterministic=False
    )
    multiply = torch.compile(operator.__matmul__) if compiled else operator.__matmul__

    def work() -> Tensor:
        with unfused_attention():
            return multiply(columns)

    return work
