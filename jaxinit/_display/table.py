"""Rows as a table in a terminal or a notebook. Users' text stays text in both."""

import html
from collections.abc import Sequence

from jaxinit._base.text import plain

Rows = Sequence[Sequence[object]]

_MOST_ROWS = 400


def _cell(value: object) -> str:
    if value is None:
        return "-"
    return f"{value:.4g}" if isinstance(value, float) else plain(str(value))


def _cells(rows: Rows) -> list[list[str]]:
    if len(rows) <= _MOST_ROWS:
        return [list(map(_cell, row)) for row in rows]
    gap = [f"({len(rows) - _MOST_ROWS} more rows)", *[""] * (len(rows[0]) - 1)]
    return [*_cells(rows[: _MOST_ROWS // 2]), gap, *_cells(rows[-_MOST_ROWS // 2 :])]


def as_text(header: Sequence[str], rows: Rows, notes: Sequence[str] = ()) -> str:
    cells = _cells(rows)
    widths = [max(map(len, column)) for column in zip(header, *cells, strict=True)]
    lines = (header, ["-" * width for width in widths], *cells)
    table = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
    return "\n".join([*table, *map(plain, notes)])


def as_html(header: Sequence[str], rows: Rows, notes: Sequence[str] = ()) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        inner = (f'<{tag} style="text-align:left">{html.escape(cell)}</{tag}>' for cell in cells)
        return f"<tr>{''.join(inner)}</tr>"

    body = "".join(line("td", cells) for cells in _cells(rows))
    after = "".join(f"<p>{html.escape(plain(note))}</p>" for note in notes)
    table = f"<table><thead>{line('th', header)}</thead><tbody>{body}</tbody></table>"
    # The classes keep MathJax from reading a name with dollar signs as a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore">{table}{after}</div>'
