"""Say in plain words where a count deserves doubt."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from bigcount.geometry import show
from bigcount.report.charts import number
from bigcount.report.wording import Summary, found_nothing, shape_of, unbiased_of

Caution = tuple[str, str]  #: a heading, and what it means

_FEWEST_VOXELS = (2, 4, 4)  # across a nucleus
_THIN, _AT_FACES = 5, 0.1  # diameters, and the share of the nuclei that must touch a face for that to matter
_SATURATED, _FAINT, _FADED, _SWING = 0.1, 2.0, 0.4, 0.1
_ENOUGH = 10  # nuclei, to say anything of their brightness
_ENOUGH_FOR_SWING = 20


def cautions(summary: Summary, pictures: dict[str, Any], sensitivity: dict[str, Any] | None) -> list[Caution]:
    if not summary["count"]:
        cause = "Nothing of the size of a nucleus stands out from the noise. " * found_nothing(summary)
        return [
            ("No nuclei were found", f"{cause}If the slices show some, check --channel, --diameter and --threshold.")
        ]
    found = [
        *_of_geometry(summary, pictures["share_at_faces"]),
        *_of_brightness(pictures["brightness"], summary["method"]),
    ]
    if sensitivity and sensitivity["nuclei"] >= _ENOUGH_FOR_SWING:
        near = sensitivity["near"]
        ratios = [sensitivity["ratios"][index] for index in near]
        if (swing := max(abs(ratio - 1) for ratio in ratios)) > _SWING:
            least, most = (f"{sensitivity['thresholds'][index]:.4g}" for index in (near[0], near[-1]))
            text = (
                f"In a sample, thresholds from {least} to {most} move the count by up to {swing:.0%}. Look at the "
                "least certain detections, and use one threshold for all volumes that you compare."
            )
            found.append(("The count hangs on the threshold", text))
    if summary["method"] == "objects":
        text = "This method also leaves out all that touches a face of the volume. In tissue, use the default method."
        found.append(("Touching nuclei count as one", text))
    return found


def _of_geometry(summary: Summary, share_at_faces: float) -> Iterator[Caution]:
    if not (diameter := summary["diameter_voxels"]) or summary["method"] == "objects":
        return
    if np.less(np.round(diameter, 1), _FEWEST_VOXELS).any():
        yield (
            "Nuclei span very few voxels",
            f"They are {show(diameter)} voxels wide, and bigcount has been scored down to {show(_FEWEST_VOXELS)}. "
            "Nuclei may merge, or fall between the planes.",
        )
    across = np.divide(shape_of(summary), diameter)
    if across.min() < _THIN and share_at_faces > _AT_FACES:
        remedy = "Use the density without edge bias, or compare" if unbiased_of(summary) else "Compare"
        yield (
            "The volume is only a few nuclei thick",
            f"It spans {across.min():.1f} diameters along {'zyx'[across.argmin()]}. Nuclei that a face cuts may be "
            f"counted though centred outside, which raises the density. {remedy} only volumes of one shape.",
        )


def _of_brightness(brightness: dict[str, Any] | None, method: str) -> Iterator[Caution]:
    if not brightness or (sampled := sum(brightness["nuclei"])) < _ENOUGH:
        return
    if brightness["at_top"] > max(_SATURATED * sampled, 2):
        yield (
            "Nuclei are saturated",
            f"{brightness['at_top'] / sampled:.0%} of the sampled nuclei are flat at the highest intensity, "
            f"{brightness['top']:g}. Saturation hides the gaps between neighbours, which may then merge.",
        )
    if brightness["contrast"] < _FAINT * brightness["noise"]:
        yield (
            "Nuclei are faint against the noise",
            f"A typical one is {number(brightness['contrast'])} above the background, and the noise of one voxel is "
            f"{number(brightness['noise'])}. Dim nuclei may be missed, and blotches of noise counted.",
        )
    # By nuclei and not by bands, so that a few strays at one end decide nothing.
    contrasts = np.repeat(np.subtract(brightness["nucleus"], brightness["background"]), brightness["nuclei"])
    first, *_, last = (float(np.median(quarter)) for quarter in np.array_split(contrasts, 4))
    if sampled >= 2 * _ENOUGH and 0 <= min(first, last) < _FADED * max(first, last):
        risk = "The model allows for some fading" if method == "gan" else "One threshold serves all depths"
        yield (
            "The signal fades with depth",
            f"Nuclei at {'high' if last < first else 'low'} z have {min(first, last) / max(first, last):.0%} of the "
            f"contrast of those at the other end. {risk}; check the dim slices for missed nuclei.",
        )
