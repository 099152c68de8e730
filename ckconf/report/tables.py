"""Lays a table out within a terminal's width, with nothing cut off."""

import re
from collections.abc import Iterator, Sequence

from rich import box
from rich.table import Table
from rich.text import Text

_GAP = 2
_NARROWEST_FOLD = 12


def fitted(headers: Sequence[str], rows: Sequence[Sequence[Text]], width: int) -> Iterator[Table]:
    """One table, or where the columns are too many, several that each begin with the first.

    A header that begins with > heads figures, which are never folded. A column with no header is a bar, and
    is the first thing to go.
    """
    natural = [
        max(line.cell_len for cell in (Text(header.removeprefix(">")), *column) for line in cell.split("\n"))
        for header, column in zip(headers, zip(*rows, strict=True), strict=True)
    ]
    longest_words = [
        max((len(word) for cell in column for word in cell.plain.split()), default=0)
        for column in zip(*rows, strict=True)
    ]
    least = [
        size if header.startswith(">") else min(size, _NARROWEST_FOLD)
        for header, size in zip(headers, natural, strict=True)
    ]

    def span(sizes: Sequence[int], columns: Sequence[int]) -> int:
        return sum(sizes[column] + _GAP for column in columns) - _GAP

    has_room = span(natural, range(len(headers))) <= width
    groups = [[0]]
    for column in (column for column in range(1, len(headers)) if headers[column] or has_room):
        if len(groups[-1]) > 1 and span(least, [*groups[-1], column]) > width:
            groups.append([0])
        groups[-1].append(column)

    for columns in groups:
        sizes = list(natural)
        for floors in list(map(max, longest_words, least)), least:  # break between words before inside one
            while span(sizes, columns) > width and (slack := [c for c in columns if sizes[c] > floors[c]]):
                sizes[max(slack, key=sizes.__getitem__)] -= 1
        table = Table(
            box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0), border_style="dim"
        )
        for column in columns:
            title = headers[column].removeprefix(">")
            justify = "left" if title == headers[column] else "right"
            table.add_column(title, justify=justify, width=sizes[column], overflow="fold")  # type: ignore[arg-type]
        for row in rows:
            table.add_row(*(_broken_at_dots(row[column], sizes[column]) for column in columns))
        yield table


def _broken_at_dots(cell: Text, width: int) -> Text:
    """A module's path that is too long for its column goes on at one of its dots."""
    if cell.cell_len <= width:
        return cell
    pieces = re.compile(rf".{{1,{width}}}$|.{{1,{width}}}(?=\.)|.{{1,{width}}}")
    lines = cell.plain.split("\n")
    broken = [piece for line in lines for piece in ([line] if " " in line else pieces.findall(line))]
    return Text("\n".join(broken), cell.style)
