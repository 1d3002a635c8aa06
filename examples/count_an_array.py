"""Count a NumPy array, and work with the table."""

import numpy as np

import bigcount

# Put your own (z, y, x) array here.
image = bigcount.simulate(np.random.default_rng(1), (48, 96, 96), diameter=12).as_uint16()

result = bigcount.count(image, spacing=(0.5, 0.5, 0.5), diameter=6)
print(f"{result.count} nuclei, {result.summary['density_per_mm3']:,.0f} in a cubic millimetre")
for warning in result.warnings:
    print(warning)

inner = result.nuclei[~result.nuclei.touches_face]
print(f"{len(inner)} of them lie clear of the faces; the least certain are:")
print(inner.nsmallest(3, "score").to_string(index=False))
