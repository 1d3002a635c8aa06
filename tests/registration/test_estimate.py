import numpy as np
import pytest
import torch
from scipy import ndimage

from bigcount import BigcountError
from bigcount.blockwise.cluster import Cluster
from bigcount.registration import tasks
from bigcount.registration.deformable import solve
from bigcount.registration.deformable.solve import RegistrationOptions
from bigcount.registration.register import estimate
from bigcount.registration.sections import open_stack

SIDE = 96
PIXELS = np.indices((SIDE, SIDE), float)


def smooth(rng, shape, sigma):
    noise = ndimage.gaussian_filter(rng.normal(size=shape), sigma, mode="wrap")
    return noise / noise.std()


def block(count, seed=0):
    return 0.5 + 0.15 * smooth(np.random.default_rng(seed), (count + 12, SIDE, SIDE), (3, 1.5, 1.5))[:count]


def cut(planes, size=1.5, seed=0):
    """Return distorted sections, and for each of their pixels where it lay in its plane."""
    rng = np.random.default_rng(seed)
    origins = [PIXELS + size * (smooth(rng, PIXELS.shape, (0, 14, 14)) + rng.normal(0, 1, (2, 1, 1))) for _ in planes]
    sections = [ndimage.map_coordinates(*pair, mode="nearest") for pair in zip(planes, origins, strict=True)]
    return [section + rng.normal(0, 0.02, section.shape) for section in sections], np.array(origins)


def photograph(planes):
    return list(
        1 - ndimage.gaussian_filter(planes, (0, 1.5, 1.5)) + np.random.default_rng(1).normal(0, 0.04, planes.shape)
    )


def errors(alignment, origins, inner=np.s_[24:-24:4, 24:-24:4]):
    """(section, point, 2): where the volume has a section's pixels, less where they belong."""
    points = PIXELS[:, *inner].reshape(2, -1).T
    found = [placement.transform.to_volume(points) for placement in alignment.placements]
    return found - origins[:, :, *inner].reshape(len(origins), 2, -1).swapaxes(1, 2)


def length(vectors):
    return np.linalg.norm(vectors, axis=-1).mean()


@pytest.fixture(scope="module")
def run(device, tmp_path_factory):
    with Cluster(device, 1).start() as runner:

        def run(sections, references=None, work=None, progress=False, **options):
            rounds = tasks.Tasks(runner, work or tmp_path_factory.mktemp("work"), progress)
            return estimate(rounds, open_stack(sections, references), RegistrationOptions(**options))

        run.runner = runner
        yield run


@pytest.mark.slow
def test_neighbours_and_references_together_beat_either(run, tmp_path):
    planes = block(6)
    sections, origins = cut(planes)
    methods = ("simultaneous", "references", "sequential", "consecutive", "affine")
    error = {m: length(errors(run(sections, photograph(planes), tmp_path, method=m), origins)) for m in methods}
    assert min(error, key=error.get) == "simultaneous"
    assert error["simultaneous"] < 0.3 * error["affine"]
    assert max(error["references"], error["sequential"]) < 0.5 * error["affine"]


@pytest.mark.slow
def test_a_reference_of_something_else_is_flagged_and_the_neighbours_stand_in(run):
    planes = block(5)
    sections, origins = cut(planes)
    references = photograph(planes)
    references[2] = block(1, seed=9)[0]
    alignment = run(sections, references)
    assert [placement.flag for placement in alignment.placements] == [None, None, "reference", None, None]
    assert length(errors(alignment, origins)[2]) < 0.5


@pytest.mark.slow
def test_a_bent_cone_keeps_its_curve_and_its_taper_across_windows(run, monkeypatch):
    monkeypatch.setattr(solve, "_WINDOW", 18)
    along = np.linspace(-1, 1, 28)
    planes = []
    for plane, t in zip(block(28), along, strict=True):
        within = (PIXELS - np.array([54 - 14 * t**2, 48 + 6 * t])[:, None, None]) / (1 + 0.15 * t)
        planes.append(ndimage.map_coordinates(plane, within + 48) * (30 - np.hypot(*within)).clip(0, 1))
    sections, origins = cut(planes, 1.0)
    error = errors(run(sections), origins, np.s_[36:62:3, 36:62:3])
    error -= error.mean((0, 1))  # the frame may lie anywhere
    before = (PIXELS - origins)[:, :, 36:62:3, 36:62:3].reshape(28, 2, -1).swapaxes(1, 2)
    assert length(error) < 0.6 * length(before)
    assert length(np.diff(error, axis=0)) < 0.15 * length(np.diff(before, axis=0))


def test_two_specimens_in_one_stack_break_it_once(run):
    alignment = run(cut([*block(3), *block(3, seed=5)])[0])
    assert [placement.flag for placement in alignment.placements] == [None, None, None, "break", None, None]


def test_finished_tasks_are_reused_until_a_section_changes(run, tmp_path, monkeypatch):
    sections, _ = cut(block(3))
    first = run(sections, work=tmp_path)
    each, sent, heard = run.runner.each, [], []

    def spy(work, pieces):
        sent.extend(pieces := list(pieces))
        return each(work, pieces)

    monkeypatch.setattr(run.runner, "each", spy)
    again = run(sections, work=tmp_path, progress=lambda *report: heard.append(report))
    assert (heard[0], heard[-1]) == (("Matching sections", 0, 2), ("Deforming", 1, 1))
    assert not sent
    assert np.array_equal(first.placements[1].transform.controls, again.placements[1].transform.controls)
    run([sections[0][::-1, ::-1], *sections[1:]], work=tmp_path)
    assert len(sent) == 3  # its two matches, and the window


def test_what_cannot_be_registered_is_refused(run):
    sections = list(block(2))
    with pytest.raises(BigcountError, match="needs references"):
        run(sections, method="references")
    with pytest.raises(BigcountError, match="Every section is blank"):
        run([np.ones((SIDE, SIDE))] * 2)
    with pytest.raises(BigcountError, match="No reference resembles"):
        run(sections, [np.zeros((SIDE, SIDE))] * 2)


@pytest.mark.slow
def test_every_tensor_is_made_on_the_chosen_device(run, monkeypatch):
    """One that is made without a device has no values here, and on a GPU it would be in the wrong place."""
    planes = block(3)
    sections, origins = cut(planes)
    call = tasks._call

    def _call(*arguments):
        with torch.device("meta"):
            return call(*arguments)

    _call.__module__, _call.__qualname__ = call.__module__, call.__qualname__  # so that it is sent by name
    monkeypatch.setattr(tasks, "_call", _call)
    assert length(errors(run(sections, photograph(planes)), origins)) < 0.5


def test_empty_slides_and_stray_images_are_flagged_and_passed_over(run):
    sections, _ = cut(block(4))
    noise = np.random.default_rng(0).normal(0, 0.003, (3, SIDE, SIDE))
    slides = 0.8 - 0.15 * np.square(PIXELS / SIDE - 0.5).sum(0) + noise  # darker toward the corners
    strays = ndimage.zoom(block(2, seed=7), (1, 3, 3))
    sections[3] = sections[3] / 20  # pale, but it matches
    alignment = run([*strays, *sections[:2], *slides, *sections[2:]], method="affine")
    flags = [placement.flag for placement in alignment.placements]
    assert flags == ["unrelated"] * 2 + [None] * 2 + ["blank"] * 3 + [None] * 2
    assert max(alignment.shape) < 1.3 * SIDE
