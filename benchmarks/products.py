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
        yield from _rows(setting, name, counts[setting.gpu], compiled=False)
    for name, counts in EXAMPLES.items() if setting.gpu else ():  # on a CPU it takes minutes to compile
        yield from _rows(setting, name, counts[setting.gpu], compiled=True)


def _rows(setting: Setting, name: str, count: int, compiled: bool) -> Iterator[Row]:
    task = build_task(setting.settings(f"{WORKLOADS[name]} data.subset={count}"), setting.device)
    subject = task.subject()
    objective = subject.objective(0)
    vectors = torch.randn(BLOCK, objective.layout.dimension, device=setting.device)
    work, note = f"{BLOCK} products, {name}, {count:,} examples", ""
    with objective.isolated(), torch.compiler.set_stance("default"):
        hessian = Hessian(objective, subject.survey)
        rivals = [_curvlinops(task, vectors, chunk, compiled) for chunk in [count, count // 8][: 2 - compiled]]
        if compiled:
            try:
                note = f"curvlinops: {setting.seconds(rivals[0]):.0f} s to compile"
            except RuntimeError as error:
                print(f"curvlinops does not compile for the {name}: {type(error).__name__}")
                return
        works = lambda: Hessian(objective, subject.survey), lambda: hessian(vectors), *rivals
        linearising, ours, *theirs = setting.race(*works, repeats=3)
    yield Row(
        work, ours + linearising / BLOCKS_AT_A_POINT, "curvlinops" + ", compiled" * compiled, min(theirs), "ms", note
    )


def _curvlinops(task: Task, vectors: Tensor, chunk: int, compiled: bool = False) -> Callable[[], Tensor]:
    from curvlinops import HessianLinearOperator

    inputs, targets = task.batches.data.train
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
