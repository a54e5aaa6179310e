"""The errors that Stoker raises. Each message names the cause and the remedy."""


class StokerError(Exception):
    """Base of every error that Stoker raises."""


class UsageError(StokerError, ValueError):
    """An argument or a pipeline that cannot work, whatever the data holds."""


class DataError(StokerError, ValueError):
    """A file or folder whose content is damaged or is not what was asked for."""


class MissingError(StokerError, FileNotFoundError):
    """A path that does not exist."""


class StorageError(StokerError, OSError):
    """A fault of the disk or network. The data may be fine, so this is never skipped as a bad sample."""


class SampleError(StokerError):
    """One sample could not be read or processed. The original error is the `__cause__`."""


class WorkerError(StokerError, RuntimeError):
    """A worker process died, or did not answer in time."""


class TrainingError(StokerError, RuntimeError):
    """A run cannot go on: its loss is not finite, or another rank has gone."""


class StreamError(StokerError, TypeError):
    """`len` or indexing was used on a stream. A TypeError, so that `list(stream)` still works."""


class PositionError(StokerError, IndexError):
    """An index past the end of a data set."""


class MissingExtraError(StokerError, ImportError):
    """An optional dependency is not installed."""

    @classmethod
    def of(cls, purpose: str, package: str, extra: str) -> "MissingExtraError":
        return cls(
            f"{purpose} needs {package}, which is not installed. "
            f'Run `pip install ".[{extra}]"` in your clone of Stoker.'
        )
