"""Reads a multipart/form-data body."""

from typing import Any

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from ...schemas.errors import invalid, quoted

_MOST_FIELDS = 64


def read_form(content: bytes, content_type: str) -> dict[str, bytes]:
    """Returns each field's content by its name."""
    kind, options = parse_options_header(content_type)
    if kind.lower() != b"multipart/form-data" or not options.get(b"boundary"):
        raise invalid(f"the body must be multipart/form-data with a boundary, not {quoted(content_type)}")
    fields, name, value, headers, data = dict[str, bytes](), bytearray(), bytearray(), dict[bytes, bytes](), bytearray()
    has_ended = False

    def end_header() -> None:
        headers[bytes(name).lower()] = bytes(value)
        del name[:], value[:]

    def end_part() -> None:
        field = parse_options_header(headers.get(b"content-disposition"))[1].get(b"name", b"").decode(errors="replace")
        if len(fields) == _MOST_FIELDS:
            raise invalid(f"the form has more than {_MOST_FIELDS} fields")
        if field in fields:
            raise invalid(f"{quoted(field)} can be given only once")
        fields[field] = bytes(data)
        headers.clear()
        data.clear()

    def end() -> None:
        nonlocal has_ended
        has_ended = True

    def into(buffer: bytearray) -> Any:
        return lambda piece, start, stop: buffer.extend(piece[start:stop])

    callbacks: Any = {"on_header_field": into(name), "on_header_value": into(value), "on_part_data": into(data)}
    callbacks |= {"on_header_end": end_header, "on_part_end": end_part, "on_end": end}
    try:
        MultipartParser(options[b"boundary"], callbacks).write(bytes(content))
    except FormParserError as error:
        raise invalid(f"the body is not valid multipart/form-data: {error}") from None
    if not has_ended:
        raise invalid("the form ends before its last boundary")
    return fields
