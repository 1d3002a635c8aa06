import itertools
import math

import numpy as np
import pytest
import torch

from bigcount.registration.deformable.mrf import minimise, solve_trws, total_cost

LABELS = 3


def random_field(shape, seed, device="cpu", coupling=1.0):
    """Any pair of labels has its own cost, so the edges are neither symmetric nor submodular."""
    rng = np.random.default_rng(seed)
    parts = rng.random((*shape, LABELS)), coupling * rng.random((len(shape), *shape, LABELS**2))
    entries = rng.permutation(LABELS**2).reshape(LABELS, LABELS)
    return *(torch.tensor(part, dtype=torch.float32, device=device) for part in parts), torch.tensor(entries).to(device)


def every_energy(unary, pairwise, entries):
    unary, pairwise, entries = (part.cpu().numpy() for part in (unary, pairwise, entries))
    shape = unary.shape[:-1]
    labels = np.array(list(itertools.product(range(LABELS), repeat=math.prod(shape)))).T.reshape(*shape, -1)
    total = 0.0
    for node in np.ndindex(shape):
        total = total + unary[node][labels[node]]
        for axis in range(len(shape)):
            if (other := tuple(np.add(node, np.eye(len(shape), dtype=int)[axis])))[axis] < shape[axis]:
                total = total + pairwise[axis][node][entries[labels[node], labels[other]]]
    return total


@pytest.mark.parametrize("shape", [(1, 1, 1), (7, 1, 1), (1, 6, 1), (1, 1, 5)])
def test_a_chain_is_solved_exactly_in_one_sweep(shape, device):
    for seed in range(10):
        field = random_field(shape, seed, device)
        assert total_cost(*field, solve_trws(*field, 1)) == pytest.approx(every_energy(*field).min(), abs=1e-4)


@pytest.mark.parametrize("shape", [(2, 2, 2), (1, 3, 3), (3, 1, 3)])
def test_small_grids_come_to_what_brute_force_finds(shape, device):
    gaps = []
    for seed in range(15):
        field = random_field(shape, seed, device)
        energies = every_energy(*field)
        found = total_cost(*field, minimise(*field, torch.zeros(shape, dtype=torch.long, device=device), 8))
        gaps.append((found - energies.min()) / (energies.mean() - energies.min()))
    assert np.sum(np.abs(gaps) < 1e-5) >= 12
    assert np.mean(gaps) < 0.03


def test_a_convex_grid_is_solved_exactly():
    for seed in range(10):
        unary, pairwise, _ = random_field((2, 2, 2), seed)
        entries = torch.arange(LABELS)[:, None] - torch.arange(LABELS) + LABELS - 1
        field = unary, 0.5 * (torch.arange(5.0) - 2 + pairwise[..., :1] - 0.5).square(), entries
        assert total_cost(*field, solve_trws(*field, 20)) == pytest.approx(every_energy(*field).min(), abs=1e-4)


def test_the_best_labelling_is_never_given_up():
    for seed in range(10):
        field = random_field((2, 2, 2), seed, coupling=10)
        energies = every_energy(*field)
        best = torch.tensor(np.unravel_index(energies.argmin(), [LABELS] * 8)).view(2, 2, 2)
        assert torch.equal(minimise(*field, best, 1), best)
