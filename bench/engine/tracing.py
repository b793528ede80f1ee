"""Record a function's tensor operations once, to run them without modules, vmap or autograd."""

import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
IDENTITIES = (aten.detach.default, aten.alias.default)
RESHAPES = (aten.view.default, aten._unsafe_view.default)
# As methods of their first argument these take the same arguments, and a call costs a microsecond less.
METHODS = (
    *(aten.view.default, aten.expand.default, aten.permute.default, aten.unsqueeze.default, aten.transpose.int),
    *(aten.t.default, aten.clone.default, aten.mm.default, aten.bmm.default, aten.sum.dim_IntList, aten.neg.default),
    *(aten.add.Tensor, aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.ne.Scalar, aten.tanh.default),
)


class Program:
    """A function as a flat list of tensor operations, which several threads may run at once.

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
    ) -> None:
        """Runs `function` once, on copies. Whatever it does in Python is frozen."""
        copies = tree_map_only(Tensor, torch.clone, tuple(arguments))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            module = make_fx(lambda *given: function(*given), rewrites)(*copies)
        self.given = threading.local()
        self.draws = [self._hoisted(node, index) for index, node in enumerate(_draws_of(module.graph) * hoist)]
        _drop_idle_views(module.graph)
        if not (compiled or copies[0].is_cuda):
            _reuse_memory(module.graph)
            _call_methods(module.graph)
        self.code = module.recompile().src
        # Called from Python, compiled CPU kernels keep the interpreter's lock, and threads would take turns.
        options: dict[str, Any] = {} if copies[0].is_cuda else {"cpp_wrapper": True}
        self.run = torch.compile(module, fullgraph=True, dynamic=False, options=options) if compiled else module.forward

    def __call__(self, *arguments: Any, drawn: Sequence[Tensor] = ()) -> Any:
        self.given.drawn = drawn
        return self.run(*arguments)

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


def _drop_idle_views(graph: Graph) -> None:
    """Autograd leaves many views that undo each other, and at each a thread gives up the interpreter's lock."""
    # An operation that changes a tensor's shape in place must find a view of its own.
    if any(torch.Tag.inplace_view in getattr(node.target, "tags", ()) for node in graph.nodes):
        return
    for node in graph.nodes:
        if node.target in RESHAPES and node.args[0].target in RESHAPES:
            node.update_arg(0, node.args[0].args[0])
        if same := _same_as(node):
            node.replace_all_uses_with(same)
    for node in reversed(graph.nodes):
        if not node.users and _is_view(node):
            graph.erase_node(node)


def _same_as(node: Any) -> Node | None:
    """An earlier node with the same value and memory."""
    if node.target in IDENTITIES:
        return node.args[0]
    resizes = node.target in (*RESHAPES, aten.expand.default)
    if resizes and node.meta["val"].shape == getattr(node.args[0].meta.get("val"), "shape", None):
        return node.args[0]
    swaps = node.target in (aten.t.default, aten.transpose.int)
    if swaps and (node.target, node.args[1:]) == (node.args[0].target, node.args[0].args[1:]):
        return node.args[0].args[0]
    return None


def _reuse_memory(graph: Graph) -> None:
    """Write GELU's gradient over the one it is made from, which is still in the cache, if nothing else reads that."""
    for node in graph.find_nodes(op="call_function", target=aten.gelu_backward.default):
        delta: Any = node.args[0]
        owner = delta
        while len(owner.users) == 1 and _is_view(owner):
            owner = owner.args[0]
        if len(owner.users) == 1 and _is_fresh(owner) and delta.meta["val"].stride() == node.meta["val"].stride():
            node.target = aten.gelu_backward.grad_input
            node.update_kwarg("grad_input", delta)


def _call_methods(graph: Graph) -> None:
    """A small model's step is mostly the cost of its calls."""
    for node in graph.nodes:
        if node.target in METHODS and isinstance(node.args[0], Node):
            node.op, node.target = "call_method", node.target.overloadpacket.__name__


def _is_fresh(node: Any) -> bool:
    """Whether it returns memory of its own."""
    return node.target in (
        aten.mm.default,
        aten.cat.default,
        aten.upsample_nearest2d.default,
    ) or "_linear_pointwise" in str(node.target)


def _is_view(node: Node) -> bool:
    return node.target in RESHAPES or getattr(node.target, "is_view", False)
