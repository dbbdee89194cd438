"""The exceptions for mistakes that a user can correct."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

DISTRIBUTION_NAMES = {"google.protobuf": "protobuf", "python_calamine": "python-calamine"}


class PostNormError(ValueError):
    """An invalid input or setting. The command prints the message alone, with no traceback."""


class LineError(PostNormError):
    """An invalid line of input. A caller that numbers its lines differently can raise it again with its own number."""

    def __init__(self, line_number: int, problem: str) -> None:
        super().__init__(line_number, problem)
        self.line_number, self.problem = line_number, problem

    def __str__(self) -> str:
        return f"line {self.line_number} {self.problem}"


@contextmanager
def wrap_value_errors() -> Iterator[None]:
    """Raise PostNormError for a ValueError from code that validates settings but cannot import this module."""
    try:
        yield
    except ValueError as error:
        raise PostNormError(str(error)) from error


def require_modules(*module_names: str, purpose: str) -> None:
    """Import optional libraries, or raise an error with the command that installs the missing ones."""
    missing = []
    for module_name in module_names:
        try:
            import_module(module_name)
        except ImportError:
            missing.append(DISTRIBUTION_NAMES.get(module_name, module_name))
    if missing:
        raise PostNormError(f"{purpose} requires {', '.join(missing)}. Run: pip install {' '.join(missing)}")
