"""The audit's files in a count's folder."""

import hashlib
from dataclasses import asdict

from bigcount.auditing.sample import FORMAT_VERSION, Sample
from bigcount.errors import BigcountError
from bigcount.io.atomic import replacing
from bigcount.io.results import Output

PAGE, RESULT = "audit.html", "audit.json"
_SAMPLE, _WRITTEN = "audit-sample", "audit-written"


def recall_sample(output: Output) -> Sample | None:
    saved = output.recall(_SAMPLE)
    return Sample.from_dict(saved) if saved and saved["format_version"] == FORMAT_VERSION else None


def note_sample(output: Output, sample: Sample) -> None:
    output.note(_SAMPLE, {"format_version": FORMAT_VERSION, **asdict(sample)})


def is_replaceable(output: Output, name: str) -> bool:
    path = output.path / name
    if not path.is_file():
        return not path.exists()
    return hashlib.sha256(path.read_bytes()).hexdigest() in (output.recall(_WRITTEN) or ())


def require_replaceable(output: Output, name: str) -> None:
    if not is_replaceable(output, name):
        raise BigcountError(f"{output.path / name} was edited or was not written by bigcount; move or rename it.")


def write_own(output: Output, name: str, text: str) -> None:
    require_replaceable(output, name)
    content = text.encode()
    output.note(_WRITTEN, [*(output.recall(_WRITTEN) or ()), hashlib.sha256(content).hexdigest()])
    with replacing(output.path / name) as partial:
        partial.write_bytes(content)
