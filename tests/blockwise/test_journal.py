import contextlib

from hypothesis import given
from hypothesis import strategies as st

from bigcount.blockwise.checkpoint import Journal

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
