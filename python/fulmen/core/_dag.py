"""The lines of a trace as a graph, for reordering them."""

import dataclasses
import enum
from collections.abc import Callable, Sequence

from fulmen import _C
from fulmen.core import prims
from fulmen.core.symbol import BoundSymbol


class TOPOSORT_ORDER(enum.Enum):
    TOP_DOWN = enum.auto()
    BOTTOM_UP = enum.auto()


@dataclasses.dataclass(eq=False)
class Node:
    bsym: BoundSymbol
    parents: list["Node"] = dataclasses.field(default_factory=list, repr=False)
    children: list["Node"] = dataclasses.field(default_factory=list, repr=False)


def _orders_everything(bsym: BoundSymbol) -> bool:
    """Other lines may read the memory that it writes through any view."""
    return bsym.sym is prims.python_return or (bsym._op is not None and _C._inspection.overwrites(bsym._op))


def bsym_list_to_dag(bsyms: Sequence[BoundSymbol]) -> tuple[list[Node], list[Node]]:
    """The nodes without parents, and those without children. Edges keep effects in order, too."""
    nodes = [Node(bsym) for bsym in bsyms]
    makers: dict[int, Node] = {}
    since_barrier: list[Node] = []
    barrier = last_effect = None
    for node in nodes:
        parents = [barrier, *(makers.get(id(proxy)) for proxy in node.bsym.flat_proxy_args)]
        if node.bsym.has_effects:
            parents.append(last_effect)
            last_effect = node
        if _orders_everything(node.bsym):
            parents += since_barrier
            barrier, since_barrier = node, []
        else:
            since_barrier.append(node)
        node.parents = list(dict.fromkeys(parent for parent in parents if parent is not None))
        for parent in node.parents:
            parent.children.append(node)
        makers.update({id(proxy): node for proxy in node.bsym.flat_proxy_outs})
    return [node for node in nodes if not node.parents], [node for node in nodes if not node.children]


def toposort_bsym_dag(
    start_nodes: Sequence[Node], toposort_order: TOPOSORT_ORDER, selector: Callable[[list[Node]], int] = lambda nodes: 0
) -> list[BoundSymbol]:
    """The lines in an order in which they can run. `selector` picks the next of those that are ready, by index."""
    is_top_down = toposort_order is TOPOSORT_ORDER.TOP_DOWN
    ready, waiting, order = list(start_nodes), dict[Node, int](), []
    while ready:
        node = ready.pop(selector(ready))
        order.append(node.bsym)
        for other in node.children if is_top_down else node.parents:
            waiting[other] = waiting.get(other, len(other.parents if is_top_down else other.children)) - 1
            if not waiting[other]:
                ready.append(other)
    return order if is_top_down else order[::-1]
