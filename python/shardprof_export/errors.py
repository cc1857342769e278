"""Failures that the user can act on."""


class ExportError(Exception):
    """Its message gives the cause and the fix, and is all that the user sees."""


def summarise(error: BaseException) -> str:
    """The first line of a library's error, which is often a page long."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".: ") if lines else type(error).__name__
