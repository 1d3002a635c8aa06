"""A run in words: its settings, and a paragraph for a paper's methods."""

from pathlib import PureWindowsPath
from typing import Any

from bigcount.geometry import show
from bigcount.report.charts import number

Summary = dict[str, Any]
_PAPER = "Han et al., “Nuclei counting in microscopy images with three dimensional generative adversarial networks”"
_METHODS = {"gan": "gan (learned counter)", "watershed": "watershed (baseline)", "objects": "objects (baseline)"}


def shape_of(summary: Summary) -> list[int]:
    return [stop - start for start, stop in summary["box"]]


def file_name(path: str) -> str:
    """Pages get shared, and the folders above a file may be private."""
    return PureWindowsPath(path).name or path  # which splits at both kinds of slash


def unbiased_of(summary: Summary) -> dict[str, Any] | None:
    """Return the figures inside the guard zone, unless they show that the tissue does not fill the volume."""
    inner = summary.get("unbiased")
    is_filled = (
        inner
        and inner["count"] >= 10
        and 0.6 < inner["density_per_megavoxel"] / summary["density_per_megavoxel"] < 1.25
    )
    return inner if is_filled else None


def title(source: str, well: str | None, scene: str | None, timepoint: int | None = None) -> str:
    parts = {"well": well, "scene": scene, "time point": timepoint}
    name = file_name(source)
    return ", ".join([name, *(f"{kind} {value}" for kind, value in parts.items() if value is not None)])


def settings(summary: Summary) -> dict[str, str]:
    spacing, model, levels = summary["spacing_um"], summary["model"], summary["intensity"]
    is_part = shape_of(summary) != summary["shape"]
    rows = {
        "Input": file_name(summary["input"]),
        "Channel": summary["channel"],
        "Shape (z, y, x)": f"{show(summary['shape'])} voxels of {summary['dtype']}",
        "Pyramid level": summary["level"],
        "Box counted": is_part and _box(summary),
        "Voxel size": f"{show(spacing)} µm" if spacing else "unknown",
        "Nucleus diameter": _diameter(summary),
        "Method": _METHODS[summary["method"]],
        "Threshold": "none" if summary["threshold"] is None else f"{summary['threshold']:.6g}",
        "Model": model and f"{file_name(model['path'] or 'shipped')}, SHA-256 {model['sha256'][:12]}",
        "Intensity": levels and f"background {levels['background']:.5g}, nucleus {levels['nucleus']:.5g}",
        "Device": summary["device"],
        "Versions": ", ".join(f"{name} {version}" for name, version in summary["versions"].items()),
    }
    return {name: str(value) for name, value in rows.items() if value}


def methods_paragraph(summary: Summary, *, has_regions: bool) -> str:
    spacing, unbiased = summary["spacing_um"], unbiased_of(summary)
    sentences = [
        f"Nuclei were counted with bigcount {summary['versions']['bigcount']} in "
        + (f"channel {summary['channel']} of " if summary["channel"] else "")
        + f"a volume of {show(shape_of(summary))} voxels (z, y, x)"
        + (f", each {show(spacing)} µm" if spacing else "")
        + (f", taken from a larger image at {_box(summary)}" if shape_of(summary) != summary["shape"] else "")
        + (f", at level {summary['level']} of the image pyramid" if summary["level"] else "")
        + ".",
        summary["method"] != "objects" and f"The typical nucleus diameter was {_diameter(summary)}.",
        _detection(summary),
        summary.get("labels") and "Each detection was grown to a whole nucleus and measured.",
        has_regions and "Each nucleus was assigned to the region that holds its centre.",
        f"The count was {number(summary['count'])}, or {density(summary)}.",
        unbiased
        and "To avoid edge bias, density was also taken from the nuclei centred inside a guard zone of one diameter, "
        f"as in the optical disector: {number(unbiased['count'])} nuclei, or {density(unbiased)}.",
    ]
    return " ".join(sentence for sentence in sentences if sentence)


def density(counted: dict[str, Any]) -> str:
    if counted["density_per_mm3"] is None:
        return f"{number(counted['density_per_megavoxel'])} per million voxels"
    return f"{number(counted['density_per_mm3'])} per mm³"


def found_nothing(summary: Summary) -> bool:
    """Tell whether the survey met nothing but noise, so that no block ran."""
    return summary["threshold"] is None or (summary["method"] != "objects" and not summary["intensity"])


def _detection(summary: Summary) -> str:
    if found_nothing(summary):
        return "No object of the size of a nucleus stood out from the noise."
    threshold = f"{summary['threshold']:.6g}"
    if summary["method"] == "objects":
        return (
            "By the rules of Fiji's 3D Objects Counter, each 26-connected set of at least 10 voxels with an intensity "
            f"of {threshold} or more was one object, and objects that touched a face of the volume were left out."
        )
    if summary["method"] == "watershed":
        return (
            f"The volume was resampled to make nuclei round, smoothed, sharpened and thresholded at {threshold}. Each "
            "local maximum of the smoothed Euclidean distance transform, the marker of a watershed basin, was one "
            "nucleus, except for specks."
        )
    model = summary["model"]
    weights = "custom weights" if model["path"] else "the shipped weights, trained on simulated volumes only"
    return (
        f"The volume was resampled to a fixed nucleus size, and a 3D convolutional network ({weights}; SHA-256 "
        f"{model['sha256'][:12]}) predicted a distance map, after {_PAPER}. Each 26-connected component of the map "
        f"above {threshold} was one nucleus, except for specks, if its centre lay inside the volume."
    )


def _diameter(summary: Summary) -> str | None:
    origin = "estimated from the data" if summary["diameter_estimated"] else "set by the user"
    if (fitted := summary["diameter_fitted_voxels"]) and fitted != summary["diameter_voxels"]:
        origin += f" and corrected from the data to {show(fitted)} voxels"
    unit = "µm" if summary["spacing_um"] else "voxels"
    return f"{show(summary['diameter'])} {unit}, {origin}" if summary["diameter"] else None


def _box(summary: Summary) -> str:
    return ", ".join(f"{axis} {start}:{stop}" for axis, (start, stop) in zip("zyx", summary["box"], strict=True))
