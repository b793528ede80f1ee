"""Make a traced graph cheaper to run from Python, without changing any number that it computes.

At each call of an operation, even of a view, a thread hands over the interpreter's lock. Threads that make many calls
spend much of their time waiting for it, so the aim is to make few.
"""

import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from bench.probes.fast.threads import using_threads

aten = torch.ops.aten
IDENTITIES = (aten.detach.default, aten.alias.default)
RESHAPES = (aten.view.default, aten._unsafe_view.default)
PERMUTATIONS = (aten.t.default, aten.transpose.int, aten.permute.default)
UNMARKED_VIEWS = (
    operator.getitem,
    aten._unsafe_view.default,
    aten.unsafe_split.Tensor,
    aten.unsafe_split_with_sizes.default,
)
# As methods of their first argument these take the same arguments, and a call costs a microsecond less.
METHODS = (
    *(aten.view.default, aten.expand.default, aten.permute.default, aten.unsqueeze.default, aten.transpose.int),
    *(aten.t.default, aten.clone.default, aten.mm.default, aten.bmm.default, aten.sum.dim_IntList, aten.neg.default),
    *(aten.add.Tensor, aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.ne.Scalar, aten.tanh.default),
)
FRESH = ("mm", "cat", "upsample_nearest2d", "_linear_pointwise")  # they return memory of their own

Flat = Callable[..., Sequence[Any]]


@dataclass(frozen=True)
class Stages:
    """A graph of several arguments in pieces: `rest` takes what each of `parts` makes of one argument's leaves."""

    parts: Sequence[Flat]
    rest: Flat


def drop_idle_views(graph: Graph) -> None:
    """Autograd leaves many views that undo each other."""
    if _reshapes_in_place(graph):
        return
    for node in graph.nodes:
        if node.target in RESHAPES and node.args[0].target in RESHAPES:
            node.update_arg(0, node.args[0].args[0])
        if node.target in PERMUTATIONS and node.args[0].target in PERMUTATIONS:
            order = [_order(node.args[0])[axis] for axis in _order(node)]
            node.target, node.args = aten.permute.default, (node.args[0].args[0], order)
        if same := _same_as(node):
            node.replace_all_uses_with(same)
    for node in reversed(graph.nodes):
        if not node.users and _is_view(node):
            graph.erase_node(node)


def save_copies(graph: Graph) -> None:
    """For a CPU."""
    if _reshapes_in_place(graph):
        return
    for node in list(graph.nodes):
        if node.target is aten.gelu_backward.default:
            _write_over_delta(node)
        if node.target is aten.cat.default:
            _flatten_in_one_call(node)
    drop_idle_views(graph)


def staged(module: GraphModule, leaves: Sequence[int], steady: Collection[int]) -> Stages:
    """Split a graph whose arguments have so many leaves each, so that a caller need not repeat what has not changed.

    What depends on no argument is computed now. An argument's part has the views of it, which stay true when it is
    written to. The part of a `steady` argument, which nobody writes to, has all that depends on it alone.
    """
    *nodes, output = module.graph.nodes
    given = iter(module.graph.find_nodes(op="placeholder"))
    arguments = [[next(given) for _ in range(count)] for count in leaves]
    stage: dict[Node, int | None] = {leaf: index for index, own in enumerate(arguments) for leaf in own}  # None: now
    # The caller may write to a result, so that too must be made anew each time.
    changing = {_owner(each) for node in nodes for each in _written_by(node)} | set(map(_owner, output.all_input_nodes))
    for node in () if _reshapes_in_place(module.graph) else nodes:
        if node in stage or not all(source in stage for source in node.all_input_nodes):
            continue
        sources = {stage[source] for source in node.all_input_nodes} - {None}
        lasts = _is_pure(node) and not changing & set(map(_owner, [node, *node.all_input_nodes]))
        if len(sources) <= 1 and (_is_view(node) or (lasts and sources <= set(steady))):
            stage[node] = next(iter(sources), None)

    def handed_on(index: int | None) -> list[Node]:
        own = (node for node in nodes if node in stage and stage[node] == index)
        return [node for node in own if any(stage.get(user, -1) != index for user in node.users)]

    def piece(inputs: Sequence[Node], index: int | None, results: Any) -> Flat:
        return _function(module, inputs, (n for n in nodes if stage.get(n, -1) == index), results, constants)

    constants: dict[Node, Any] = {}
    with using_threads(1):  # so that they round alike, whoever first needs the graph
        constants |= zip(handed_on(None), piece([], None, handed_on(None))(), strict=True)
    parts = [piece(own, index, handed_on(index)) for index, own in enumerate(arguments)]
    return Stages(parts, piece([n for index in range(len(leaves)) for n in handed_on(index)], -1, output.args[0]))


def _function(
    module: GraphModule, inputs: Sequence[Node], nodes: Iterable[Node], results: Any, constants: dict[Node, Any]
) -> Flat:
    graph, held = Graph(), torch.nn.Module()
    copies = {node: graph.placeholder(node.name) for node in inputs}

    def copy_of(node: Any) -> Node:
        if node not in copies:
            setattr(held, node.name, constants[node] if node in constants else operator.attrgetter(node.target)(module))
            copies[node] = graph.get_attr(node.name)
        return copies[node]

    for node in nodes:
        if node.op == "call_function":
            copies[node] = copy = graph.node_copy(node, copy_of)
            if copy.target in METHODS and isinstance(copy.args[0], Node):
                copy.op, copy.target = "call_method", node.target.overloadpacket.__name__  # type: ignore[union-attr]
    graph.output(torch.fx.map_arg(results, copy_of))
    return GraphModule(held, graph).forward


def _same_as(node: Any) -> Node | None:
    """An earlier node with the same value and memory."""
    if node.target in IDENTITIES or (node.target in PERMUTATIONS and _order(node) == sorted(_order(node))):
        return node.args[0]
    resizes = node.target in (*RESHAPES, aten.expand.default)
    if resizes and node.meta["val"].shape == getattr(node.args[0].meta.get("val"), "shape", None):
        return node.args[0]
    return None


def _order(node: Any) -> list[int]:
    """Of the axes after a permutation."""
    axes = list(range(node.meta["val"].dim()))
    if node.target is aten.permute.default:
        return [axes[axis] for axis in node.args[1]]
    if axes:
        first, second = node.args[1:] or (0, -1)
        axes[first], axes[second] = axes[second], axes[first]
    return axes


def _write_over_delta(node: Any) -> None:
    """Write GELU's gradient over the one it is made from, which is still in the cache, if nothing else reads that."""
    delta = owner = node.args[0]
    while len(owner.users) == 1 and _is_view(owner):
        owner = owner.args[0]
    if len(owner.users) == 1 and _name(owner) in FRESH and delta.meta["val"].stride() == node.meta["val"].stride():
        node.target = aten.gelu_backward.grad_input
        node.update_kwarg("grad_input", delta)


def _flatten_in_one_call(node: Any) -> None:
    """The parameters' gradients are each flattened, and then joined."""
    values = [part.meta.get("val") for part in node.args[0]]
    if len(values) > 1 and all(v is not None and v.dim() == 1 and v.dtype == values[0].dtype for v in values):
        whole = [part.args[0] if part.target in RESHAPES else part for part in node.args[0]]
        if whole != list(node.args[0]):
            node.target, node.args, node.kwargs = aten.flatten_dense_tensors.default, (whole,), {}


def _owner(node: Any) -> Node:
    """The node that made the memory in which this one's value lies."""
    if _is_view(node):
        return _owner(node.args[0])
    return node  # or it was written to, and so is known to change


def _written_by(node: Any) -> list[Node]:
    if node.op != "call_function" or _is_view(node) or _is_pure(node):
        return []
    if not (schema := getattr(node.target, "_schema", None)) or not schema.is_mutable:
        return node.all_input_nodes
    given = dict(zip((argument.name for argument in schema.arguments), node.args, strict=False)) | node.kwargs
    written: list[Node] = []
    torch.fx.map_arg(
        [given.get(a.name) for a in schema.arguments if a.alias_info and a.alias_info.is_write], written.append
    )
    return written


def _is_pure(node: Any) -> bool:
    """Whether it writes to nothing, and gives the same again. BatchNorm's schema does not admit that it writes."""
    if node.op == "get_attr":
        return True
    known = getattr(node.target, "namespace", None) in ("aten", "mkldnn") and "batch_norm" not in _name(node)
    return known and not (node.target._schema.is_mutable or torch.Tag.nondeterministic_seeded in node.target.tags)


def _is_view(node: Node) -> bool:
    return node.target in UNMARKED_VIEWS or getattr(node.target, "is_view", False)


def _reshapes_in_place(graph: Graph) -> bool:
    """An operation that changes a tensor's shape in place must find a view of its own."""
    return any(torch.Tag.inplace_view in getattr(node.target, "tags", ()) for node in graph.nodes)


def _name(node: Node) -> str:
    return getattr(node.target, "__name__", "").partition(".")[0]
