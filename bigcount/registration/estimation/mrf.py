"""Minimise a Markov random field on a regular grid, by Kolmogorov's sequential tree-reweighted message passing.

TRW-S does not need submodular costs, and is exact on a chain. It visits the nodes in order, and then in reverse.
Nodes whose coordinates have the same sum share no edge, so each such diagonal is updated at once.
"""

import functools
import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def minimise(unary: Tensor, pairwise: Tensor, entries: Tensor, start: Tensor, sweeps: int) -> Tensor:
    """As ``solve``, but never worse than the labels of ``start``.

    Where edges along the first axis care only for the difference of their labels, many labellings are nearly as
    good, and ``solve`` may piece together parts of several. So every other layer is then solved again while the rest
    are held, which leaves no such choice.
    """
    cost = functools.partial(energy, unary, pairwise, entries)
    best = min(start, solve(unary, pairwise, entries, sweeps), key=cost)
    for parity in range(min(len(unary), 2)):
        given = unary.clone()
        given[:-1] += pairwise[0, :-1].gather(-1, entries.T[best[1:]])
        given[1:] += pairwise[0, :-1].gather(-1, entries[best[:-1]])
        trial = best.clone()
        trial[parity::2] = solve(given[parity::2], pairwise[1:, parity::2], entries, sweeps)
        best = min(best, trial, key=cost)
    return best


def solve(unary: Tensor, pairwise: Tensor, entries: Tensor, sweeps: int) -> Tensor:
    """Return a label for each node: the labelling of least energy that any of the sweeps found.

    Parameters
    ----------
    unary
        (*grid, labels): each node's cost of each label.
    pairwise
        (axes, *grid, costs): the costs on the edge from each node to the next along each axis. Those of the last
        nodes along that axis are ignored. With fewer axes than the grid has, its first ones have no edges.
    entries
        (labels, labels): which of an edge's costs is paid for the labels of its first and its second node.
    """
    *shape, labels = unary.shape
    nodes, device = math.prod(shape), unary.device
    axes = range(len(shape) - len(pairwise), len(shape))
    places = np.indices(shape).reshape(len(shape), nodes)[axes]
    strides = np.array([math.prod(shape[axis + 1 :]) for axis in axes])
    has_next, has_previous = places < np.array(shape)[axes, None] - 1, places > 0
    # Each node's costs are shared evenly among the chains that pass through it.
    chains = torch.tensor(np.maximum(has_next.sum(0), has_previous.sum(0)).clip(1), device=device)[:, None]
    levels = places.sum(0)
    diagonals = np.split(np.argsort(levels, kind="stable"), np.cumsum(np.bincount(levels))[:-1])

    def edges(diagonal: NDArray[Any], exists: NDArray[Any], sign: int) -> list[Tensor]:
        axes, rows = np.nonzero(exists[:, diagonal])
        sources = diagonal[rows]
        targets = sources + sign * strides[axes]
        found = (diagonal, rows, targets, axes * nodes + np.minimum(sources, targets))
        return [torch.tensor(part, device=device) for part in found]

    forward = [edges(diagonal, has_next, 1) for diagonal in diagonals]
    backward = [edges(diagonal, has_previous, -1) for diagonal in reversed(diagonals)]
    costs = pairwise.reshape(len(axes) * nodes, -1)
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
    for axis, costs in enumerate(pairwise, chosen.ndim - len(pairwise)):
        length = chosen.shape[axis] - 1
        entry = entries[chosen.narrow(axis, 0, length), chosen.narrow(axis, 1, length)]
        total += costs.narrow(axis, 0, length).gather(-1, entry[..., None]).double().sum()
    return total.item()
