from pathlib import Path

import pytest

from bigcount import BigcountError
from bigcount.registration.ordering import pair_references, put_in_order, with_gaps


def places(names):
    return with_gaps(put_in_order([Path(f"{name}.png") for name in names.split()]))


def stems(paths):
    return " ".join(path.stem if path else "_" for path in paths)


@pytest.mark.parametrize(
    "expected",
    [
        "s8 s9 S10 _ s12",
        "5 10 _ 20 25",
        "z-2 z-1 z0 _ z2",
        "m7_s1 m7_s2 _ m7_s4",
        "1 2 2b 3 _ 5 overview",
        "1 2 _ 4 99999999999",
        "1 4 6 9 13",
        "Cc10-5 CD31-3 He Ki67-7",
        "CD3 CD4 CD8",
        "slide1_1 slide1_3 slide2_1",
    ],
)
def test_only_a_numbered_series_has_gaps(expected):
    assert stems(places(" ".join(reversed(expected.replace(" _", "").split())))) == expected


@pytest.mark.parametrize(
    ("sections", "expected"),
    [
        ("He Ki67", "he KI67"),
        ("s1 s2 s4", "face001 face002 _ face004"),
        ("s1 s2 s4", "face1 face2 face3 face4"),
        ("s1 s2 s3", "IMG_4501 IMG_4502 IMG_4503"),
    ],
)
def test_references_pair_by_name_number_or_order(sections, expected):
    assert stems(pair_references(places(sections), list(filter(None, places(expected.replace(" _", "")))))) == expected


@pytest.mark.parametrize(
    ("sections", "references", "named"),
    [
        ("s1 s2 s3", "r1 r3", "no reference for s2.png;"),
        ("s1 s2", "r1 r2 r3", "no section for r3.png;"),
        ("s1 s2 s3", "r0 r1 r2", "no reference for s3.png and no section for r0.png"),
        ("He Ki67", "a b", "He.png, Ki67.png and no section for a.png, b.png"),
        ("s1 s2 s3", "r11 r12 r14", "r11.png, r12.png, r14.png"),
    ],
)
def test_references_that_cannot_be_paired_are_named(sections, references, named):
    with pytest.raises(BigcountError, match=named):
        pair_references(places(sections), list(filter(None, places(references))))


def test_names_that_tell_channels_apart_get_a_warning(caplog):
    places("s1 s2 s3")
    assert not caplog.text
    places("s1_c0 s1_c1 s2_c0 s2_c1")
    assert "bigcount warp" in caplog.text
