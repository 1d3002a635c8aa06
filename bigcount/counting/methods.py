"""The three methods, behind two steps: measure a volume, then plan from the measures."""

import contextlib
from dataclasses import replace

from tqdm import tqdm

from bigcount.blockwise.run import Runner
from bigcount.counting.calibrate import DarkNucleiError, calibrate
from bigcount.counting.diameter import refine, sampler_for
from bigcount.counting.gan import plan_gan
from bigcount.counting.intensity import Intensity
from bigcount.counting.objects import measure_objects, plan_objects
from bigcount.counting.options import Options, choose_spacing
from bigcount.counting.plan import Measures, Plan
from bigcount.counting.verdict import OBJECTS_WARNING, judge
from bigcount.counting.watershed import measure_watershed, plan_watershed
from bigcount.geometry import Lengths, Shape, as_lengths
from bigcount.io.volume import Volume

TRIAL_BRIGHTNESS = 200


def measure(runner: Runner, volume: Volume, options: Options, diameter_voxels: Lengths | None) -> Measures:
    threshold = None if options.threshold is None else float(options.threshold)
    if options.method == "objects" or not diameter_voxels:
        measures = measure_objects(runner, volume, threshold, diameter_voxels, progress=options.progress)
        return replace(measures, warnings=[OBJECTS_WARNING])
    if options.method == "watershed":
        return measure_watershed(runner, volume, threshold, diameter_voxels, progress=options.progress)
    threshold = threshold or options.weights.settings.threshold
    sampler = sampler_for(runner, volume, options.calibrating_weights, choose_spacing(volume, options.spacing))
    with tqdm(desc="Sampling intensities", unit=" windows", leave=False, disable=not options.progress) as bar:
        calibration = calibrate(sampler, diameter_voxels, bar.update)
    if calibration and not options.estimates_diameter and (refined := refine(sampler, calibration)):
        with contextlib.suppress(DarkNucleiError):  # holes of the other size
            calibration = calibrate(sampler, refined, lambda _: None) or calibration
        diameter_voxels = calibration.trial.diameter
    own = threshold if options.weights.integer else sampler.model.settings.threshold
    warnings = judge(sampler, calibration, diameter_voxels, own, is_given=not options.estimates_diameter)
    if not calibration:
        return Measures(threshold, None, warnings=warnings)
    trial = calibration.trial
    brightness = calibration.intensity, trial.contrast or 0, trial.least_contrast
    return Measures(threshold, *brightness, trial.blanks, trial.diameter, sampler.stripes_along, warnings)


def plan(shape: Shape, options: Options, diameter_voxels: Lengths | None, measures: Measures) -> Plan:
    if options.method == "objects" or not diameter_voxels:
        planned = plan_objects(shape, measures)
    elif options.method == "watershed":
        planned = plan_watershed(shape, diameter_voxels, measures)
    else:
        planned = plan_gan(shape, as_lengths(measures.diameter_voxels or diameter_voxels), measures, options.weights)
    return replace(planned, is_labelled=options.labels, diameter_voxels=diameter_voxels)


def trial_plan(shape: Shape, options: Options, diameter_voxels: Lengths | None) -> Plan:
    """Plan for nuclei of ``TRIAL_BRIGHTNESS`` on black. It takes no reading, and has the real plan's sizes."""
    threshold = TRIAL_BRIGHTNESS / 2
    if options.method == "gan":
        threshold = options.threshold or options.weights.settings.threshold
    return plan(shape, options, diameter_voxels, Measures(threshold, Intensity(0, TRIAL_BRIGHTNESS), TRIAL_BRIGHTNESS))
