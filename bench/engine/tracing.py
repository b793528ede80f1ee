"""Record a function's tensor operations once, to run them without modules, vmap or autograd."""

import threading
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import chain, starmap
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_flatten, tree_map_only, tree_structure

from bench.engine import graphs

Part = Sequence[Any]  # what a Program has made of one of its arguments


class Program:
    """A function as a flat list of tensor operations, which several threads may run at once.

    A call is `finish` on the `part` of each argument, and a caller may keep a part for further calls. That of a
    `steady` argument holds all the work that depends on it alone. Any other stays true when its tensors are written to.

    With `hoist`, its random draws are taken out: `draw` makes them, and a call is given them as `drawn`. So members
    in different threads share one step's dropout masks, and these are the ones that the function itself would draw.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        compiled: bool = False,
        hoist: bool = False,
        rewrites: Mapping[Any, Callable[..., Any]] | None = None,
        steady: Collection[int] = (),
    ) -> None:
        """Runs `function` once, on copies. Whatever it does in Python is frozen."""
        copies, structure = tree_flatten(tree_map_only(Tensor, torch.clone, tuple(arguments)))
        self.structures = [tree_structure(argument) for argument in arguments]

        def flat(*leaves: Any) -> list[Any]:
            results, self.results = tree_flatten(function(*structure.unflatten(leaves)))
            return results

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            module = make_fx(flat, rewrites)(*copies)
        self.given = threading.local()
        self.draws = [self._hoisted(node, index) for index, node in enumerate(_draws_of(module.graph) * hoist)]
        graphs.drop_idle_views(module.graph)
        on_cpu = not (compiled or copies[0].is_cuda)
        if on_cpu:
            graphs.save_copies(module.graph)
        self.code = module.recompile().src
        if on_cpu:
            self.stages = graphs.staged(module, [each.num_leaves for each in self.structures], steady)
            return
        # Called from Python, compiled CPU kernels keep the interpreter's lock, and threads would take turns.
        options: dict[str, Any] = {} if copies[0].is_cuda else {"cpp_wrapper": True}
        run = torch.compile(module, fullgraph=True, dynamic=False, options=options) if compiled else module.forward
        self.stages = graphs.Stages([lambda *leaves: leaves] * len(arguments), run)

    def __call__(self, *arguments: Any, drawn: Sequence[Tensor] = ()) -> Any:
        return self.finish(*starmap(self.part, enumerate(arguments)), drawn=drawn)

    def part(self, position: int, argument: Any) -> Part:
        return self.stages.parts[position](*self.structures[position].flatten_up_to(argument))

    def finish(self, *parts: Part, drawn: Sequence[Tensor] = ()) -> Any:
        self.given.drawn = drawn
        return self.results.unflatten(self.stages.rest(*chain(*parts)))

    def draw(self) -> list[Tensor]:
        return [draw() for draw in self.draws]

    def _hoisted(self, node: Any, index: int) -> Callable[[], Tensor]:
        """Make the node copy a given draw, and return the function that makes the draw."""
        target, arguments, options, value = node.target, node.args, node.kwargs, node.meta["val"]
        name, filled = target.__name__.partition(".")[0], node.all_input_nodes
        if len(filled) > 1 or (filled and not name.endswith(("_", "_like"))):
            raise NotImplementedError(f"{name} draws numbers that depend on a tensor's values")

        def draw() -> Tensor:
            if not filled:
                return target(*arguments, **options)
            like = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)
            return target(like, *arguments[1:], **options)

        def drawn(into: Tensor | None = None) -> Tensor:
            return self.given.drawn[index].clone() if into is None else into.copy_(self.given.drawn[index])

        node.target, node.args, node.kwargs = drawn, arguments[: name.endswith("_")], {}
        return draw


class Untraced:
    """The function itself, for a caller that could also have a Program of it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, *arguments: Any, drawn: Sequence[Tensor] = ()) -> Any:
        return self.function(*arguments)

    def part(self, position: int, argument: Any) -> Part:
        return [argument]

    def finish(self, *parts: Part, drawn: Sequence[Tensor] = ()) -> Any:
        return self.function(*chain(*parts))

    def draw(self) -> list[Tensor]:
        return []


class Programs(dict[Any, Program]):
    """Traced functions, kept for other cohorts of the same model, data and precision."""

    def of(self, key: Any, function: Callable[..., Any], arguments: Sequence[Any], **options: Any) -> Program:
        if key not in self:
            self[key] = Program(function, arguments, **options)
        return self[key]


def capture(step: Callable[[], None], state: Sequence[Tensor]) -> Callable[[], None]:
    """`step` as a CUDA graph. It must change nothing but `state`, which the warm-up leaves as it found it."""
    before, usual, stream = [tensor.clone() for tensor in state], torch.cuda.current_stream(), torch.cuda.Stream()
    graph = torch.cuda.CUDAGraph()
    stream.wait_stream(usual)
    try:
        with torch.cuda.stream(stream):
            for _ in range(2):
                step()
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            step()
    finally:
        torch.cuda.set_stream(usual)  # a capture that fails does not put it back
        usual.wait_stream(stream)
    for tensor, saved in zip(state, before, strict=True):
        tensor.copy_(saved)
    return lambda kept=step: graph.replay()  # type: ignore[misc]  # the graph reads tensors that `step` keeps alive


def _draws_of(graph: Graph) -> list[Node]:
    """Fused attention is marked as random too, but a CPU has it only without dropout."""
    seeded = (node for node in graph.nodes if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()))
    return [node for node in seeded if "attention" not in str(node.target)]
