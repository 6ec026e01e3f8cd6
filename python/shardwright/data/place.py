"""Where a row came from, so that errors can say so."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from shardwright.errors import InputError

_LONGEST_QUOTE = 80


@dataclass(frozen=True)
class Place:
    path: Path
    number: int
    unit: str = "line"

    def error(self, message: str) -> InputError:
        return InputError(f"{self.path}, {self.unit} {self.number}: {message}")

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Puts this place in front of any InputError raised inside."""
        try:
            yield
        except InputError as error:
            raise self.error(str(error)) from None


Record = tuple[Place, object]


def unreadable(path: Path, error: OSError) -> InputError:
    return InputError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.")


def quote(value: object) -> str:
    """A user's value for a message: short, on one line, with control characters escaped."""
    text = repr(value)
    return text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + "..."
