"""Minimise a Markov random field on a regular grid, by Kolmogorov's sequential tree-reweighted message passing.

TRW-S does not need submodular costs, and is exact on a chain. It visits the nodes in order, and then in reverse.
Nodes whose coordinates have the same sum share no edge, so each such diagonal is updated at once.
"""

import math

import numpy as np
import torch
from torch import Tensor


def solve(unary: Tensor, pairwise: Tensor, entries: Tensor, sweeps: int) -> Tensor:
    """Return a label for each node: the labelling of least energy that any of the sweeps found.

    Parameters
    ----------
    unary
        (*grid, labels): each node's cost of each label.
    pairwise
        (axes, *grid, costs): the costs on the edge from each node to the next along each axis. Those of the last
        nodes along that axis are ignored.
    entries
        (labels, labels): which of an edge's costs is paid for the labels of its first and its second node.
    """
    *shape, labels = unary.shape
    nodes, device = math.prod(shape), unary.device
    places = np.indices(shape).reshape(len(shape), nodes)
    strides = np.array([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])
    has_next, has_previous = places < np.array(shape)[:, None] - 1, places > 0
    # Each node's costs are shared evenly among the chains that pass through it.
    chains = torch.tensor(np.maximum(has_next.sum(0), has_previous.sum(0)).clip(1), device=device)[:, None]
    levels = places.sum(0)
    diagonals = np.split(np.argsort(levels, kind="stable"), np.cumsum(np.bincount(levels))[:-1])

    def edges(diagonal: np.ndarray, exists: np.ndarray, sign: int) -> list[Tensor]:
        axes, rows = np.nonzero(exists[:, diagonal])
        sources = diagonal[rows]
        targets = sources + sign * strides[axes]
        found = (diagonal, rows, targets, axes * nodes + np.minimum(sources, targets))
        return [torch.tensor(part, device=device) for part in found]

    forward = [edges(diagonal, has_next, 1) for diagonal in diagonals]
    backward = [edges(diagonal, has_previous, -1) for diagonal in reversed(diagonals)]
    costs = pairwise.reshape(len(shape) * nodes, -1)
    beliefs = unary.reshape(nodes, labels).clone()
    onward, back = beliefs.new_zeros(2, len(costs), labels)

    def send(order: list[list[Tensor]], table: Tensor, messages: Tensor, answers: Tensor) -> None:
        for diagonal, rows, targets, edge in order:
            source = (beliefs[diagonal] / chains[diagonal])[rows] - answers[edge]
            message = costs[edge].index_select(1, table).view(-1, labels, labels).add_(source[:, :, None]).amin(1)
            message -= message.amin(1, keepdim=True)
            beliefs.index_put_((targets,), message - messages[edge], accumulate=True)
            messages[edge] = message

    def decode() -> Tensor:
        """Fix the nodes in turn. The message from a fixed node gives way to the edge's true cost."""
        given, chosen = beliefs.clone(), torch.empty(nodes, dtype=torch.long, device=device)
        for diagonal, rows, targets, edge in forward:
            chosen[diagonal] = best = given[diagonal].argmin(1)
            paid = costs[edge[:, None], entries[best[rows]]]
            given.index_put_((targets,), paid - onward[edge], accumulate=True)
        return chosen.view(shape)

    found = []
    for _ in range(sweeps):
        send(forward, entries.flatten(), onward, back)
        send(backward, entries.T.flatten(), back, onward)
        found.append(decode())
    return min(found, key=lambda chosen: energy(unary, pairwise, entries, chosen))


def energy(unary: Tensor, pairwise: Tensor, entries: Tensor, chosen: Tensor) -> float:
    total = unary.gather(-1, chosen[..., None]).double().sum()
    for axis, costs in enumerate(pairwise):
        length = chosen.shape[axis] - 1
        entry = entries[chosen.narrow(axis, 0, length), chosen.narrow(axis, 1, length)]
        total += costs.narrow(axis, 0, length).gather(-1, entry[..., None]).double().sum()
    return total.item()
