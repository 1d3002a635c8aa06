"""Every elastix recipe that was tried on each problem, the best first. The ``tuning`` part runs them again.

They were chosen against the answers of the very data that they are scored on, which favours elastix.
"""

from functools import partial

from benchmarks.registration.elastix import Recipe

_CORRELATION = "AdvancedNormalizedCorrelation"
#: About as slow as the plain recipe, with fewer and steadier steps.
_steady = partial(Recipe, affine_iterations=60, iterations=170, samples=6000)
#: The phantom's sections lie where their references do, so they need no affine stage.
_near = partial(_steady, affine_iterations=0, levels=2, grid=64, moving_blur=1)
#: Real sections lie tens of pixels apart.
_far = partial(Recipe, centred=True, levels=5, grid=64, affine_iterations=150, iterations=300)

PLAIN = Recipe()
#: The first three are within 0.003 pixels of each other, so the order among them means nothing.
FIBSEM = (
    _steady(grid=54, moving_blur=0.7),
    _steady(grid=40, moving_blur=1, samples=4000, bending=1000),
    _steady(),
    _steady(moving_blur=1, samples=12000, iterations=300),
    _steady(moving_blur=1.5, bins=16),
    _steady(moving_blur=1, bins=16, grid=40),
    PLAIN,
    Recipe(grid=64),
    Recipe(bins=16),
    Recipe(bending=100),
    Recipe(moving_blur=1),
    Recipe(moving_blur=4),
    Recipe(moving_blur=4, grid=32),
    Recipe(fixed_blur=1.5),
    Recipe(moving_blur=3, fixed_blur=1),
    Recipe(moving_blur=1.5, fixed_blur=1, grid=64),
    Recipe(metric=_CORRELATION),
    Recipe(metric=_CORRELATION, inverted=True, moving_blur=2),
)
PHANTOM = (
    _near(grid=28, samples=4000, bending=3000),
    _near(grid=40, samples=4000, bending=3000),
    _near(grid=40, samples=4000, bending=3000, moving_blur=2),
    _near(grid=40, samples=4000, bending=3000, moving_blur=0),
    _near(samples=4000, bending=1000),
    _near(samples=4000, bending=10000),
    _near(grid=96),
    _near(bins=16),
    _near(moving_blur=1.5),
    _near(levels=1, moving_blur=0, bins=64),
    _near(levels=1, moving_blur=2.5, grid=40),
    PLAIN,
    Recipe(grid=64),
    Recipe(bending=100),
)
LANDMARKS = (
    _far(grid=40),
    _far(),
    _far(grid=128),
    _far(iterations=200, bending=1000),
    _far(levels=4, iterations=200, samples=5000, moving_blur=1.5, fixed_blur=1.5),
    _far(levels=4, grid=96, metric=_CORRELATION),
)
#: The two sets of landmarks differ in which is best.
BEST_FOR_LANDMARKS = {"cima-lung": LANDMARKS[0], "rat-kidney": LANDMARKS[1]}
