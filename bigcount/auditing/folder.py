"""The audit's files in a count's folder."""

import os
from dataclasses import asdict

from bigcount.auditing.sample import FORMAT_VERSION, Sample
from bigcount.errors import BigcountError
from bigcount.io.atomic import replacing
from bigcount.io.results import Output, digest_of

_SAMPLE, _WRITTEN = "audit-sample", "audit-written"


def recall_sample(output: Output) -> Sample | None:
    saved = output.recall(_SAMPLE)
    return Sample.from_dict(saved) if saved and saved["format_version"] == FORMAT_VERSION else None


def note_sample(output: Output, sample: Sample) -> None:
    output.note(_SAMPLE, {"format_version": FORMAT_VERSION, **asdict(sample)})


def require_replaceable(output: Output, name: str) -> None:
    path = output.path / name
    if os.path.lexists(path) and digest_of(path) not in (output.recall(_WRITTEN) or ()):
        raise BigcountError(f"{path} was edited or was not written by bigcount; move or rename it.")


def write_own(output: Output, name: str, text: str) -> None:
    require_replaceable(output, name)
    with replacing(output.path / name) as partial:
        partial.write_bytes(text.encode())
        output.note(_WRITTEN, [*(output.recall(_WRITTEN) or ()), digest_of(partial)])
