import base64

import imagecodecs
import numpy as np

from bigcount.report.page import image_url, render_page


def test_data_reach_the_script_as_they_are(show):
    data = {"name": "</script><!-- <script>\u2028'\"&µ", "values": [1, 2.5, None]}
    assert show(render_page("bigcount.report", "base.html", data)).evaluate("DATA") == data


def test_a_png_keeps_every_pixel():
    pixels = np.arange(24, dtype=np.uint8).reshape(4, 6).T
    kind, text = image_url(pixels).split(",")
    assert kind == "data:image/png;base64"
    np.testing.assert_array_equal(imagecodecs.png_decode(base64.b64decode(text)), pixels)
