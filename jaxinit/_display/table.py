"""Rows as a table in a terminal or a notebook. Users' text stays text in both."""

import dataclasses
import html
import itertools
import re
from collections.abc import Hashable, Mapping, Sequence

from jaxinit._base.text import plain

_FOLD_ABOVE, _MOST_ROWS = 40, 400  # rows
_LONGEST_BLOCK, _LEAST_REPEATS = 100, 4


@dataclasses.dataclass(frozen=True)
class Table:
    """A table whose first column names its rows. A long one folds its repeated blocks.

    Attributes:
        lead: Lines above it.
        marks: Words beside some rows, by position. These rows are always shown.
        numbers: The format of floats.
        compared: Whether rows repeat only if all cells do, and not just their names.
    """

    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    lead: Sequence[str] = ()
    marks: Mapping[int, str] = dataclasses.field(default_factory=dict)
    numbers: str = ".10g"
    compared: bool = False

    def as_text(self) -> str:
        lines, right = self._lines(), self._numeric()
        cells = [line for line in lines if not isinstance(line, str)]
        widths = [max(map(len, column)) for column in zip(self.header, *cells, strict=False)]

        def text(line: Sequence[str]) -> str:
            if isinstance(line, str):
                return line
            columns = zip(line, widths, right, strict=False)
            padded = (cell.rjust(n) if r else cell.ljust(n) for cell, n, r in columns)
            return "  ".join([*padded, *line[len(widths) :]]).rstrip()

        table = map(text, (list(self.header), ["-" * width for width in widths], *lines))
        return "\n".join([*map(plain, self.lead), *table])

    def as_html(self) -> str:
        sides = [*("right" if right else "left" for right in self._numeric()), "left"]

        def row(tag: str, line: Sequence[str]) -> str:
            if isinstance(line, str):
                return (
                    f'<tr><td colspan="{len(self.header)}" style="text-align:left">{line}</td></tr>'
                )
            pairs = zip(map(html.escape, line), sides, strict=False)
            cells = "".join(
                f'<{tag} style="text-align:{side}">{cell}</{tag}>' for cell, side in pairs
            )
            return (
                f'<tr style="font-weight:bold">{cells}</tr>'
                if line[len(self.header) :]
                else f"<tr>{cells}</tr>"
            )

        lead = "<br>".join(html.escape(plain(line)) for line in self.lead)
        body = "".join(row("td", line) for line in self._lines())
        table = f"<table><thead>{row('th', list(self.header))}</thead><tbody>{body}</tbody></table>"
        # The classes keep MathJax from reading a name with dollar signs as a formula.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore">{lead and f"<p>{lead}</p>"}{table}</div>'
        )

    def _numeric(self) -> list[bool]:
        columns = (
            [row[i] for row in self.rows if row[i] is not None] for i in range(len(self.header))
        )
        return [bool(own) and all(isinstance(x, int | float) for x in own) for own in columns]

    def _cells(self, position: int) -> list[str]:
        def cell(value: object) -> str:
            if isinstance(value, float):
                return format(value, self.numbers)
            return "-" if value is None else plain(str(value))

        mark = [f"<- {self.marks[position]}"] if position in self.marks else []
        return [*map(cell, self.rows[position]), *mark]

    def _lines(self) -> list[Sequence[str]]:
        """Each shown row's cells, and one text for each run of rows that is left out."""
        keys: list[Hashable] = [
            (re.sub(r"\d+", "#", str(row[0])), *(map(str, row[1:]) if self.compared else ()))
            for row in self.rows
        ]
        keys = [position if position in self.marks else key for position, key in enumerate(keys)]
        folded = _repeats(keys) if len(keys) > _FOLD_ABOVE else set()
        left = [position for position in range(len(keys)) if position not in folded]
        cut = set(left[_MOST_ROWS // 2 : -_MOST_ROWS // 2]) - self.marks.keys()
        lines: list[Sequence[str]] = []
        for is_hidden, group in itertools.groupby(
            range(len(keys)), lambda i: i in folded or i in cut
        ):
            run = list(group)
            if is_hidden:
                lines.append(
                    f"... {len(run)} more rows" + ", in blocks like these" * cut.isdisjoint(run)
                )
            else:
                lines += map(self._cells, run)
        return lines


def _repeats(keys: Sequence[Hashable]) -> set[int]:
    """The positions in each run of equal blocks, but for its first block and its last."""
    hidden, start = set[int](), 0
    while start < len(keys):
        most, skipped = 0, range(0)
        for size in range(1, min(_LONGEST_BLOCK, (len(keys) - start) // _LEAST_REPEATS) + 1):
            end = start + size
            while end < len(keys) and keys[end] == keys[end - size]:
                end += 1
            count = (end - start) // size
            if count >= _LEAST_REPEATS and count * size > max(most, 2 * _LEAST_REPEATS):
                most, skipped = count * size, range(start + size, start + (count - 1) * size)
        hidden.update(skipped)
        start += most or 1
    return hidden
