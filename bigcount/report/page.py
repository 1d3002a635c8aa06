"""Render a template as one HTML file that needs no other and may not use the network, and lay out its charts.

A template extends ``base.html`` and fills its blocks ``title`` and ``body``, and if it likes ``style`` and ``script``.
There, ``{{ asset("name.js") }}`` inlines a file from its own package. The script finds ``data`` as ``DATA``.
"""

from __future__ import annotations

import base64
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import imagecodecs
import jinja2
import numpy as np
from markupsafe import Markup
from numpy.typing import NDArray

from bigcount.text import number

_JPEG_QUALITY = 88
_ACROSS, _UP = (58, 326), (172, 10)  # the plot's place in the view box of ``charts.html``
_RAMP = np.array([(244, 248, 249), (178, 216, 222), (84, 162, 184), (23, 105, 138), (14, 46, 78)])


def render_page(package: str, template: str, /, data: object = None, **context: Any) -> str:
    """Render a template that lies in ``package``. Text is escaped, and ``data`` must suit JSON, so without NaN."""
    page = _environment(package).get_template(template).render(data=data, **context)
    return page.encode(errors="replace").decode()  # a file's name need not be valid Unicode


def image_url(pixels: NDArray[np.uint8], *, lossy: bool = False) -> str:
    """Return a data URL of a grey (y, x) or colour (y, x, 3) picture: a PNG, or if ``lossy`` a JPEG."""
    pixels = np.ascontiguousarray(pixels)
    encoded = imagecodecs.jpeg8_encode(pixels, level=_JPEG_QUALITY) if lossy else imagecodecs.png_encode(pixels)
    return f"data:image/{'jpeg' if lossy else 'png'};base64,{base64.b64encode(encoded).decode()}"


@functools.cache
def _environment(package: str) -> jinja2.Environment:
    loader = jinja2.ChoiceLoader([jinja2.PackageLoader(name, "") for name in (package, "bigcount.report")])
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.globals["asset"] = lambda name: Markup(loader.get_source(environment, name)[0])
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment


@dataclass(frozen=True)
class Line:
    """One curve of a chart."""

    name: str
    x: Sequence[float]
    y: Sequence[float]


@dataclass(frozen=True)
class Axis:
    """One side of a chart."""

    label: str
    least: float
    most: float
    ends: tuple[int, int]
    is_whole: bool = False  #: ticks are whole numbers

    def __call__(self, value: float) -> float:
        """Return the place of a value in the view box."""
        share = (value - self.least) / (self.most - self.least) if self.most > self.least else 0.5
        return round(self.ends[0] + share * (self.ends[1] - self.ends[0]), 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        """The place and the text of each tick."""
        if self.most <= self.least:
            return [(self(self.least), number(self.least))]
        step = max(round_step((self.most - self.least) / 2.5), self.is_whole)
        values = np.arange(math.ceil(self.least / step), math.floor(self.most / step + 1e-9) + 1) * step
        return [(self(value), _tick(value)) for value in values]


@dataclass(frozen=True)
class Chart:
    """What ``charts.html`` draws as SVG."""

    x: Axis
    y: Axis
    bars: Sequence[tuple[float, float, int]] = ()  #: from, to and height
    lines: Sequence[Line] = ()
    rule: float | None = None  #: an x to point out


def bar_chart(edges: Sequence[float], counts: Sequence[int], label: str) -> Chart:
    """Lay out a histogram of nuclei, from n + 1 edges and n counts."""
    bars = list(zip(edges, edges[1:], counts, strict=False))
    return Chart(Axis(label, edges[0], edges[-1], _ACROSS), Axis("Nuclei", 0, 1.08 * max(counts), _UP, True), bars)


def line_chart(
    lines: Sequence[Line], x_label: str, y_label: str, rule: float | None = None, *, whole: str = ""
) -> Chart:
    """Lay out some curves. ``whole`` names the axes, of x and y, that have only whole numbers."""
    x, y = [at for line in lines for at in line.x], [at for line in lines for at in line.y]
    across = Axis(x_label, min(x), max(x), _ACROSS, "x" in whole)
    return Chart(across, Axis(y_label, min(0, *y), max(0, 1.08 * max(y)), _UP, "y" in whole), (), lines, rule)


def round_step(most: float) -> float:
    """Return the largest of 1, 2 or 5 times a power of ten that is no more than ``most``.

    >>> round_step(430)
    200.0
    """
    power = 10.0 ** math.floor(math.log10(most))
    return power * max(factor for factor in (1, 2, 5) if factor == 1 or factor * power <= most)


def colours(shares: Any) -> NDArray[np.uint8]:
    """Map values from 0 to 1 to red, green and blue, from pale to dark."""
    channels = [np.interp(shares, np.linspace(0, 1, len(_RAMP)), channel) for channel in _RAMP.T]
    return np.stack(channels, axis=-1).round().astype(np.uint8)


def _tick(value: float) -> str:
    size, suffix = next(((size, suffix) for size, suffix in ((1e6, "M"), (1e3, "k")) if abs(value) >= size), (1, ""))
    return f"{value / size:g}{suffix}" if abs(value) >= 1e5 else f"{value:,g}"


#: What ``charts.html`` needs in a page's context.
HELPERS = {"number": number, "ramp": ", ".join(f"rgb({red} {green} {blue})" for red, green, blue in _RAMP)}
