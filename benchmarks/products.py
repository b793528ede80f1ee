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
        yield _row(setting, name, counts[setting.gpu])


def _row(setting: Setting, name: str, count: int) -> Row:
    task = build_task(setting.settings(f"{WORKLOADS[name]} data.subset={count}"), setting.device)
    subject = task.subject()
    objective = subject.objective(0)
    vectors = torch.randn(BLOCK, objective.layout.dimension, device=setting.device)
    with objective.isolated():
        hessian = Hessian(objective, subject.survey)
        rivals = {"": _curvlinops(task, vectors, count), ", in chunks": _curvlinops(task, vectors, count // 8)}
        works = lambda: Hessian(objective, subject.survey), lambda: hessian(vectors), *rivals.values()
        linearising, ours, *theirs = setting.race(*works, repeats=3 if setting.gpu else 1)
        times, note = dict(zip(rivals, theirs, strict=True)), ""
        if setting.gpu:  # on a CPU it takes minutes to compile
            with torch.compiler.set_stance("default"):
                note = _try_compiled(setting, _curvlinops(task, vectors, count, compiled=True), times)
    best = min(times, key=times.__getitem__)
    work = f"{BLOCK} products, {name}, {count:,} examples"
    return Row(work, ours + linearising / BLOCKS_AT_A_POINT, f"curvlinops{best}", times[best], "ms", note)


def _try_compiled(setting: Setting, work: Callable[[], object], times: dict[str, float]) -> str:
    try:
        compiling = setting.seconds(work)
    except RuntimeError as error:
        return f"curvlinops does not compile: {type(error).__name__}"
    (times[", compiled"],) = setting.race(work, repeats=3)
    return f"curvlinops: {compiling:.0f} s to compile"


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
