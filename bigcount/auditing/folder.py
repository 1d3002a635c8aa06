"""The audit's files in a count's folder."""

from dataclasses import asdict

from bigcount.auditing.sample import FORMAT_VERSION, Sample
from bigcount.errors import BigcountError
from bigcount.io.atomic import replacing
from bigcount.io.results import Ledger, Output, digest_of

_SAMPLE, _WRITTEN = "audit-sample", "audited"


def recall_sample(output: Output) -> Sample | None:
    saved = output.recall(_SAMPLE)
    return Sample.from_dict(saved) if saved and saved["format_version"] == FORMAT_VERSION else None


def note_sample(output: Output, sample: Sample) -> None:
    output.note(_SAMPLE, {"format_version": FORMAT_VERSION, **asdict(sample)})


def require_replaceable(output: Output, name: str) -> None:
    if not Ledger(output.work / _WRITTEN).may_replace(path := output.path / name):
        raise BigcountError(f"{path} was edited or was not written by bigcount; move or rename it.")


def write_own(output: Output, name: str, text: str) -> None:
    require_replaceable(output, name)
    with replacing(output.path / name) as partial:
        partial.write_bytes(text.encode())
        Ledger(output.work / _WRITTEN).add(digest_of(partial))
