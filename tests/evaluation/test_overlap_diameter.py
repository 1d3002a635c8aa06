import numpy as np
from phantoms import balls, scattered

import bigcount


def test_balls_have_the_labels_size_whatever_diameter_the_count_used():
    centres = scattered((32, 48, 48))
    labels = balls((32, 48, 48), centres, background=0, brightness=1, noise=0, blur=0).astype(np.uint8)
    result = bigcount.count(balls((32, 48, 48), centres), diameter=7.5, device="cpu")
    assert bigcount.evaluate(result, labels, rule="overlap").overall.f1 == 1
    assert bigcount.evaluate(result, labels, rule="overlap", diameter=7.5).overall.f1 < 0.5
