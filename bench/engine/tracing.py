"""Record a function's tensor operations once, to run them without modules, vmap or autograd."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.proxy_tensor import make_fx

aten = torch.ops.aten
IDENTITIES = (aten.detach.default, aten.alias.default)
RESHAPES = (aten.view.default, aten._unsafe_view.default)
FRESH = (aten.mm.default, aten.upsample_nearest2d.default)  # they return memory of their own

Programs = dict[Any, Callable[..., Any]]


def trace(function: Callable[..., Any], arguments: Sequence[Any], compiled: bool) -> Callable[..., Any]:
    """`function` as a flat list of tensor operations, which several threads may run at once.

    Tracing runs it once, on copies. It raises RuntimeError if the function reads a tensor's value on the host.
    """
    copies = torch.utils._pytree.tree_map_only(Tensor, torch.clone, tuple(arguments))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        module = make_fx(lambda *given: function(*given))(*copies)
    _drop_idle_views(module.graph)
    if not (compiled or copies[0].is_cuda):
        _reuse_memory(module.graph)
    module.recompile()
    if not compiled:
        return module.forward
    # Called from Python, compiled CPU kernels keep the interpreter's lock, and threads would take turns.
    options: dict[str, Any] = {} if copies[0].is_cuda else {"cpp_wrapper": True}
    return torch.compile(module, fullgraph=True, dynamic=False, options=options)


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
    if node.target in RESHAPES and node.meta["val"].shape == getattr(node.args[0].meta.get("val"), "shape", None):
        return node.args[0]
    if node.target is aten.t.default and node.args[0].target is aten.t.default:
        return node.args[0].args[0]
    return None


def _reuse_memory(graph: Graph) -> None:
    """Write GELU's gradient over the one it is made from, which is still in the cache, if nothing else reads that."""
    for node in graph.find_nodes(op="call_function", target=aten.gelu_backward.default):
        delta: Any = node.args[0]
        owner = delta
        while len(owner.users) == 1 and _is_view(owner):
            owner = owner.args[0]
        if len(owner.users) == 1 and owner.target in FRESH and delta.meta["val"].stride() == node.meta["val"].stride():
            node.target = aten.gelu_backward.grad_input
            node.update_kwarg("grad_input", delta)


def _is_view(node: Node) -> bool:
    return node.target in RESHAPES or getattr(node.target, "is_view", False)
