"""Turn a template into one HTML file that needs no other, and that may not use the network.

A template extends ``base.html`` and fills its blocks ``title`` and ``body``, and if it likes ``style`` and ``script``.
There, ``{{ asset("name.js") }}`` inlines a file from its own package. The script finds ``data`` as ``DATA``.
"""

import base64
import functools
from typing import Any

import imagecodecs
import jinja2
import numpy as np
from markupsafe import Markup
from numpy.typing import NDArray

_JPEG_QUALITY = 88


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
