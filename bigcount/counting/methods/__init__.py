"""The three ways to find nuclei in a block, by the names that ``--method`` takes. ``base.Method`` is what each does."""

from bigcount.counting.methods.base import Method
from bigcount.counting.methods.gan import Gan
from bigcount.counting.methods.objects import Objects
from bigcount.counting.methods.watershed import Watershed

METHODS: dict[str, type[Method]] = {"gan": Gan, "watershed": Watershed, "objects": Objects}
