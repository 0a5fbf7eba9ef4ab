from typing import Any


def print_table(rows: list[dict[str, Any]], if_empty: str) -> None:
    def cell(column: str, value: Any) -> str:
        # repr keeps a caller's id from moving the cursor, and tells 7 from '7'.
        return repr(value) if column == "id" else "-" if value is None else str(value)

    if not rows:
        print(if_empty)
        return
    table = [[column.upper() for column in rows[0]], *([cell(*item) for item in row.items()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for line in table:
        print("  ".join(text.ljust(width) for text, width in zip(line, widths, strict=True)).rstrip())
