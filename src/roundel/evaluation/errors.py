"""The errors of an evaluation."""

from roundel.errors import RoundelError, UsageError


class CasesError(UsageError):
    """A cases file cannot be read. The text names the line and the cause."""


class RowError(CasesError):
    """A `CasesError` from code that knows the line, but not the file."""

    def __init__(self, line: int, cause: object) -> None:
        super().__init__(f"line {line}: {cause}")


class JournalError(UsageError):
    """No journal can be kept. Nothing has run yet."""


class EvaluationError(RoundelError):
    """An attempt could not be scored."""


class ThresholdError(RoundelError, AssertionError):
    """A report is under its threshold."""
