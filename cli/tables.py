from typing import Any


def printable(text: str) -> str:
    """Makes text safe for a terminal: a model's name or a request's id must not move the cursor."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def format_table(rows: list[dict[str, Any]]) -> str:
    def cell(column: str, value: Any) -> str:
        if column == "id":
            # repr tells 7 from '7'.
            return "-" if value == "" else repr(value)
        return "-" if value is None else printable(str(value))

    if not rows:
        return ""
    table = [[column.upper() for column in rows[0]], *([cell(*item) for item in row.items()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in table)


def print_table(rows: list[dict[str, Any]], if_empty: str) -> None:
    print(format_table(rows) or if_empty)
