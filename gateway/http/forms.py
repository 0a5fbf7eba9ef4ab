"""Reads a multipart/form-data body, whole or while it arrives."""

from typing import Any

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from ...schemas.errors import invalid, quoted

_MOST_FIELDS = 64


class FormReader:
    """Takes a form in parts. Between two, its user may empty a field's buffer, so that a file is never held whole."""

    def __init__(self, content_type: str) -> None:
        kind, options = parse_options_header(content_type)
        if kind.lower() != b"multipart/form-data" or not options.get(b"boundary"):
            raise invalid(f"the body must be multipart/form-data with a boundary, not {quoted(content_type)}")
        self.fields: dict[str, bytearray] = {}
        self.filenames: dict[str, str] = {}
        self._name, self._value, self._data = bytearray(), bytearray(), bytearray()
        self._disposition, self._has_ended = b"", False
        callbacks: Any = {
            "on_header_field": lambda piece, start, stop: self._name.extend(piece[start:stop]),
            "on_header_value": lambda piece, start, stop: self._value.extend(piece[start:stop]),
            "on_part_data": lambda piece, start, stop: self._data.extend(piece[start:stop]),
            "on_header_end": self._end_header,
            "on_headers_finished": self._begin_field,
            "on_end": lambda: setattr(self, "_has_ended", True),
        }
        try:
            self._parser = MultipartParser(options[b"boundary"], callbacks)
        except FormParserError as error:
            raise _malformed(error) from None

    def feed(self, part: bytes) -> None:
        try:
            self._parser.write(part)
        except FormParserError as error:
            raise _malformed(error) from None

    def require_end(self) -> None:
        if not self._has_ended:
            raise invalid("the form ends before its last boundary")

    def _end_header(self) -> None:
        if self._name.lower() == b"content-disposition":
            self._disposition = bytes(self._value)
        del self._name[:], self._value[:]

    def _begin_field(self) -> None:
        options, self._disposition = parse_options_header(self._disposition)[1], b""
        field = options.get(b"name", b"").decode(errors="replace")
        if len(self.fields) == _MOST_FIELDS:
            raise invalid(f"the form has more than {_MOST_FIELDS} fields")
        if field in self.fields:
            raise invalid(f"{quoted(field)} can be given only once")
        self.fields[field] = self._data = bytearray()
        self.filenames[field] = options.get(b"filename", b"").decode(errors="replace")


def _malformed(error: FormParserError) -> Exception:
    return invalid(f"the body is not valid multipart/form-data: {error}")


def read_form(content: bytes, content_type: str) -> dict[str, bytes]:
    """Returns each field's content by its name."""
    form = FormReader(content_type)
    form.feed(bytes(content))
    form.require_end()
    return {name: bytes(data) for name, data in form.fields.items()}
