import numpy as np
import pytest

from bigcount.synthetic.scene import simulate


@pytest.fixture(scope="session")
def tissue():
    """A volume to learn from, with nuclei of 9 voxels."""
    return simulate(np.random.default_rng(0), (24, 40, 40), 9).as_uint16()


@pytest.fixture
def steps_taken(monkeypatch):
    """Record the steps of a trainer, and interrupt it once, before step ``stop``."""

    def watch(trainer, stop):
        taken, step = [], trainer.step

        def watched(self, index, *others):
            taken.append(index)
            if index == stop and taken.count(stop) == 1:
                raise KeyboardInterrupt
            return step(self, index, *others)

        monkeypatch.setattr(trainer, "step", watched)
        return taken

    return watch
