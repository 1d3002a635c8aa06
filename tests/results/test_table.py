from unittest import mock

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from phantoms import balls, scattered

import bigcount
from bigcount.results.table import Table, make_rows


@given(
    sizes=st.lists(st.integers(0, 300), max_size=5),
    shape=st.tuples(st.integers(2, 5), st.integers(2, 9), st.sampled_from([3, 40_000_000])),
    rows=st.integers(1, 600),
    seed=st.integers(0, 99),
)
def test_parts_of_any_size_make_one_table_in_order_of_position(sizes, shape, rows, seed):
    rng = np.random.default_rng(seed)
    places = [rng.integers(0, np.multiply(shape, 2) - 1, (size, 3)) for size in sizes]  # halves of voxels, with ties
    batches = [(halves / 2, rng.integers(0, 256, len(halves), np.uint8)) for halves in places]
    table = Table([make_rows(*batch, np.full(len(batch[0]), 2), None) for batch in batches], shape, None, None)
    found = pd.concat(map(pd.DataFrame, table.parts(rows)))
    expected = sorted([*c, round(p / 255, 3)] for batch in batches for c, p in zip(*batch, strict=True))
    assert found[["z", "y", "x", "score"]].to_numpy().tolist() == expected
    assert found.id.tolist() == list(range(1, len(table) + 1))


@pytest.mark.parametrize("centres", [[], scattered((32, 48, 48))], ids=["empty", "full"])
@pytest.mark.slow
def test_csv_parquet_and_the_data_frame_hold_the_same_table(count, tmp_path, centres):
    image = balls((32, 48, 48), centres)
    result = count(image, diameter=3, spacing=0.3, out=tmp_path)
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "nuclei.csv"), result.nuclei, check_dtype=len(centres) > 0)
    again = count(image, diameter=3, spacing=0.3, out=tmp_path, table="parquet")
    assert (again.summary["table"], (tmp_path / "nuclei.csv").exists()) == ("nuclei.parquet", False)
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "nuclei.parquet"), result.nuclei)
    if len(centres):
        assert bigcount.evaluate(tmp_path, centres).overall.f1 == 1


def test_a_box_gives_positions_in_the_whole_volume(count):
    image = balls((40, 64, 80), [(20, 20, 20), (20, 45, 60)])
    result = count(image, diameter=10, spacing=1, box=[(4, None), (32, 64), (None, 75)])
    assert result.nuclei[["z", "y", "x", "x_um"]].to_numpy().tolist() == [pytest.approx([20, 45, 60, 60], abs=0.5)]
    assert (result.summary["shape"], result.summary["box"]) == ([40, 64, 80], [[4, 40], [32, 64], [0, 75]])
    assert result.summary["volume_mm3"] == pytest.approx(36 * 32 * 75e-9)


@given(st.integers(0, 999), st.integers(0, 60), st.integers(1, 5))
def test_of_two_cores_with_one_centre_the_larger_stays_however_the_rows_were_cut(seed, rows, batches):
    rng, reach = np.random.default_rng(seed), (1.5, 3.3, 3.3)
    centres, sizes = rng.uniform(0, 20, (rows, 3)).round(2), rng.permutation(rows) + 1
    cut = np.array_split(rng.permutation(rows), batches)
    table = Table(
        [make_rows(centres[at], np.ones(len(at), np.uint8), sizes[at], None) for at in cut], (21,) * 3, None, None
    )
    with mock.patch("bigcount.results.table._PART_ROWS", 8):
        table.drop_repeats(reach)
    kept = np.concatenate([part["core_voxels"] for part in table.parts()])
    is_near = np.linalg.norm((centres[:, None] - centres) / reach, axis=-1) <= 1
    assert sorted(kept) == sorted(sizes[~(is_near & (sizes > sizes[:, None])).any(axis=1)])
