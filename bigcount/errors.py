"""The exceptions that bigcount raises on purpose."""


class BigcountError(Exception):
    """Something that the user can put right. The message is one sentence with the cause and the remedy."""


class FatalError(BigcountError):
    """The cluster or the output folder is at fault and not the volume, so a batch cannot go on."""
