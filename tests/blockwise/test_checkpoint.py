import contextlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bigcount.blockwise.checkpoint import Journal, checkpointed_map, map_pieces
from bigcount.blockwise.cluster import Cluster

STAMP = bytes(range(32))
RECORD = 52  # bytes beside the payload


def read_all(path):
    with contextlib.closing(Journal(path)) as journal:
        return {block: journal.load(block) for block in journal.blocks()}


@given(payloads=st.lists(st.binary(max_size=40), min_size=1, max_size=6), data=st.data(), cut=st.booleans())
def test_damage_at_any_byte_gives_no_wrong_block_and_saving_goes_on(tmp_path_factory, payloads, data, cut):
    path = tmp_path_factory.mktemp("journal") / "blocks"
    with contextlib.closing(Journal(path)) as journal:
        for block, payload in enumerate(payloads):
            journal.save(block, STAMP, payload)
    content = path.read_bytes()
    at = data.draw(st.integers(0, len(content) - 1))
    path.write_bytes(content[:at] if cut else content[:at] + bytes([content[at] ^ 0x10]) + content[at + 1 :])

    with contextlib.closing(Journal(path)) as journal:
        journal.save(99, STAMP, b"later")
    ends = [sum(RECORD + len(payload) for payload in payloads[: block + 1]) for block in range(len(payloads))]
    hit = next(block for block, end in enumerate(ends) if at < end)
    found, in_length = read_all(path), 4 <= at - [0, *ends][hit] < 12
    assert found.pop(99) == b"later"
    assert found.items() <= dict(enumerate(payloads)).items()
    assert set(range(hit if cut or in_length else len(payloads))) - {hit} <= set(found)
    assert hit not in found


def test_the_last_save_of_a_block_wins(tmp_path):
    with contextlib.closing(Journal(tmp_path / "blocks")) as journal:
        journal.save(3, bytes(32), b"old")
        journal.save(3, STAMP, b"new")
    with contextlib.closing(Journal(tmp_path / "blocks")) as journal:
        assert (journal.stamp(3), journal.load(3), journal.stamp(4)) == (STAMP, b"new", None)


class Squares:
    """Three pieces of work, which note what is asked of them."""

    def __init__(self, path):
        self.path, self.stamps = path, ["a", "b", "c"]

    def start(self, *, keep=False):
        self.asked = None

        def run(left, load):
            self.asked = {}
            for index in left:
                self.asked[index] = load(index)
                yield index, None if keep and self.asked[index] else {"square": np.array([index**2])}

        return checkpointed_map(run, len(self.stamps), self.path, self.stamps.__getitem__)

    def reused(self, **keywords):
        results = sorted(self.start(**keywords), key=lambda result: result[0])
        assert [arrays["square"].item() for _, arrays, _ in results] == [i**2 for i in range(len(self.stamps))]
        return [is_reused for *_, is_reused in results]


@pytest.fixture
def squares(tmp_path):
    return Squares(tmp_path / "journal")


def test_a_second_map_reuses_all_and_starts_no_work(squares):
    assert squares.reused() == [False] * 3
    assert squares.asked == {0: None, 1: None, 2: None}
    assert squares.reused() == [True] * 3
    assert squares.asked is None


def test_without_a_journal_all_is_done_each_time():
    squares = Squares(None)
    assert squares.reused() == squares.reused() == [False] * 3


def test_an_interrupted_map_goes_on_after_the_last_result_that_it_gave(squares):
    with contextlib.closing(squares.start()) as results:
        next(results), next(results)
    assert squares.reused() == [True, True, False]
    assert list(squares.asked) == [2]


def test_only_a_piece_with_another_stamp_is_done_again(squares):
    squares.reused()
    squares.stamps[1] = "changed"
    assert squares.reused() == [True, False, True]
    assert squares.asked[1]["square"] == 1
    assert squares.reused() == [True] * 3


def test_a_result_that_still_holds_is_kept_under_its_new_stamp(squares):
    squares.reused()
    squares.stamps[1] = "copied"
    assert (squares.reused(keep=True), list(squares.asked)) == ([True] * 3, [1])
    assert (squares.reused(), squares.asked) == ([True] * 3, None)


def test_a_piece_without_a_stamp_is_always_asked_about_and_confirming_it_saves_nothing(squares):
    squares.stamps[0] = None
    squares.reused()
    assert squares.reused() == [False, True, True]
    size = squares.path.stat().st_size
    assert (squares.reused(keep=True), list(squares.asked)) == ([True] * 3, [0])
    assert squares.path.stat().st_size == size


def test_the_number_of_pieces_may_change(squares):
    squares.reused()
    del squares.stamps[2]
    assert squares.reused() == [True] * 2
    squares.stamps += ["c", "d"]
    assert squares.reused() == [True, True, True, False]
    squares.stamps.clear()
    assert squares.reused() == []


def test_pieces_run_on_workers_and_those_before_a_failure_are_kept(tmp_path):
    def reciprocals(pieces, path=tmp_path / "journal"):
        # The result is not contiguous, which the journal's format cannot hold.
        results = map_pieces(runner, lambda n: {"x": np.full((2, 4), 1 / n)[:, ::2]}, pieces, path, str)
        return {index: (arrays["x"].sum(), is_reused) for index, arrays, is_reused in results}

    with Cluster("cpu", 1).start() as runner:
        assert reciprocals([1, 2]) == reciprocals([1, 2], None) == {0: (4, False), 1: (2, False)}
        with pytest.raises(ZeroDivisionError):
            reciprocals([1, 2, 0])
        assert reciprocals([1, 8, 4]) == {0: (4, True), 1: (0.5, False), 2: (1, False)}
