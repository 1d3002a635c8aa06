"""The three methods, behind two steps: measure a volume, then plan from the measures."""

from dataclasses import replace

from bigcount.blockwise.run import Runner
from bigcount.counting.calibrate import sample_intensity
from bigcount.counting.gan import plan_gan
from bigcount.counting.intensity import Intensity
from bigcount.counting.objects import measure_objects, plan_objects
from bigcount.counting.options import Options
from bigcount.counting.plan import Measures, Plan
from bigcount.counting.readings import background_noise
from bigcount.counting.watershed import measure_watershed, plan_watershed
from bigcount.geometry import Lengths, Shape
from bigcount.io.volume import Volume

TRIAL_BRIGHTNESS = 200


def measure(runner: Runner, volume: Volume, options: Options, diameter_voxels: Lengths | None) -> Measures:
    threshold = None if options.threshold is None else float(options.threshold)
    if options.method == "objects" or not diameter_voxels:
        return measure_objects(runner, volume, threshold, diameter_voxels, progress=options.progress)
    windows, intensity = sample_intensity(runner, volume, diameter_voxels, progress=options.progress)
    if options.method == "watershed":
        return measure_watershed(runner, volume, diameter_voxels, windows, Measures(threshold, intensity))
    return Measures(threshold or options.weights.settings.threshold, intensity, background_noise(windows))


def plan(shape: Shape, options: Options, diameter_voxels: Lengths | None, measures: Measures) -> Plan:
    if options.method == "objects" or not diameter_voxels:
        planned = plan_objects(shape, measures)
    elif options.method == "watershed":
        planned = plan_watershed(shape, diameter_voxels, measures)
    else:
        planned = plan_gan(shape, diameter_voxels, measures, options.weights)
    return replace(planned, is_labelled=options.labels, diameter_voxels=diameter_voxels)


def trial_plan(shape: Shape, options: Options, diameter_voxels: Lengths | None) -> Plan:
    """Plan for nuclei of ``TRIAL_BRIGHTNESS`` on black. It takes no reading, and has the real plan's sizes."""
    threshold = options.weights.settings.threshold if options.method == "gan" else TRIAL_BRIGHTNESS / 2
    return plan(shape, options, diameter_voxels, Measures(threshold, Intensity(0, TRIAL_BRIGHTNESS)))
