"""Tables as CSV, plain text, Markdown and LaTeX. Text from users stays text in each."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from typing import Any

Table = list[list[str]]  # the first row is the header, and the first column names the rows

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"<": "$<$", ">": "$>$", "|": "$|$", "±": r"$\pm$", "\n": " "}
_LATEX |= {character: "\\" + character for character in "&%$#_{}"}


def number(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def as_csv(rows: Sequence[Mapping[str, Any]]) -> str:
    def inert(value: Any) -> Any:  # a spreadsheet would run such text as a formula
        risky = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
        return f"'{value}" if risky else value

    text = io.StringIO()
    writer = csv.DictWriter(text, list({key: None for row in rows for key in row}))
    writer.writeheader()
    writer.writerows({key: inert(value) for key, value in row.items()} for row in rows)
    return text.getvalue()


def as_text(table: Table) -> str:
    first, *others = (max(map(len, column)) for column in zip(*table, strict=True))
    return "\n".join(
        "   ".join([name.ljust(first), *map(str.rjust, cells, others, strict=True)])
        for name, *cells in table
    )


def escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|&~$]|\b_|_\b)", r"\\\1", text).replace("\n", " ")


def as_markdown(table: Table) -> str:
    header, *rows = ([escape_markdown(cell) for cell in row] for row in table)
    rule = ["---", *["--:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))


def escape_latex(text: str) -> str:
    return text.translate(str.maketrans(_LATEX))


def as_latex(table: Table) -> str:
    header, *rows = (" & ".join(map(escape_latex, row)) + r" \\" for row in table)
    begin = r"\begin{tabular}{l" + "r" * (len(table[0]) - 1) + "}"
    return "\n".join([begin, r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}"])
