"""The package's one exception."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from grpc import StatusCode

_CONTROLS = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def without_controls(text: str) -> str:
    """So that a user's text does not steer a terminal. Line feeds stay."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def as_log_entry(text: str) -> str:
    """The same with its later lines indented, so that none passes for another entry."""
    return re.sub("\n(?!  )", "\n  ", without_controls(text))


class Error(Exception):
    """Any failure, here or on the server. `code` says what kind it is.

    `findings` are those of a check whose rows would be refused.
    """

    def __init__(
        self,
        message: str,
        code: StatusCode = StatusCode.INVALID_ARGUMENT,
        findings: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(without_controls(message))
        self.code = code
        self.findings = findings


class Problems:
    """Gathers mistakes, so that one error reports them all."""

    def __init__(self) -> None:
        self._errors: list[Error] = []

    @contextmanager
    def under(self, key: str) -> Iterator[None]:
        try:
            with file_errors():
                yield
        except Error as error:
            self._errors.append(Error(f"{key}: {error}", error.code))

    def raise_if_any(self) -> None:
        if self._errors:
            raise Error("\n".join(map(str, self._errors)), self._errors[0].code)


_CODES: dict[int | None, StatusCode] = {
    errno.ENOENT: StatusCode.NOT_FOUND,
    errno.EACCES: StatusCode.PERMISSION_DENIED,
    errno.ENOSPC: StatusCode.RESOURCE_EXHAUSTED,
    errno.EDQUOT: StatusCode.RESOURCE_EXHAUSTED,
}


@contextmanager
def file_errors() -> Iterator[None]:
    """Turns an OSError into an Error."""
    try:
        yield
    except OSError as error:
        raise Error(str(error), _CODES.get(error.errno, StatusCode.FAILED_PRECONDITION)) from error
