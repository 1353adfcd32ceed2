"""Serialization of tables as Markdown, LaTeX and CSV, with all special characters escaped."""

import re
from collections.abc import Iterable

import pandas as pd

from qfleet.results.rendering.tables import Table

_LATEX_ESCAPES = {char: f"\\{char}" for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # At the start of a row, "[" and "*" would be parsed as arguments of the preceding "\\".
    "*": "{*}",
    "±": r"$\pm$",
}


def _collapse_whitespace(text: str) -> str:
    return " ".join(text.split())


def _escape_markdown(text: str) -> str:
    """Escape `text`, except for underscores within a word and brackets that cannot form a link."""
    return re.sub(
        r"[\\`*<>|$&~]|\](?=[(\[:])|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", _collapse_whitespace(text)
    )


def _escape_latex(text: str) -> str:
    return _collapse_whitespace(text).translate(str.maketrans(_LATEX_ESCAPES))


def format_markdown(table: Table, notes: Iterable[str] = ()) -> str:
    """Return the caption, `table` and a list of `notes` as Markdown."""
    rows = [[_escape_markdown(name) for name in table.header]]
    rows += [
        [f"**{_escape_markdown(text)}**" if is_bold else _escape_markdown(text) for text, is_bold in row]
        for row in table.rows
    ]
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    delimiter_row = [
        "-" * (width - 1) + ("-" if index < table.text_column_count else ":")
        for index, width in enumerate(widths)
    ]
    rows.insert(1, delimiter_row)
    lines = [
        " | ".join(
            text.ljust(widths[index]) if index < table.text_column_count else text.rjust(widths[index])
            for index, text in enumerate(row)
        )
        for row in rows
    ]
    paragraphs = (
        _escape_markdown(table.caption),
        "\n".join(f"| {line} |" for line in lines),
        "\n".join(f"- {_escape_markdown(note)}" for note in notes),
    )
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def format_latex(table: Table, notes: Iterable[str] = ()) -> str:
    """Return `table` as a `tabular` for `\\input`, preceded by its caption and `notes` as comments."""
    rows = [
        [rf"\textbf{{{_escape_latex(text)}}}" if is_bold else _escape_latex(text) for text, is_bold in row]
        for row in table.rows
    ]
    header, *body = (" & ".join(row) + r" \\" for row in [[*map(_escape_latex, table.header)], *rows])
    alignments = "l" * table.text_column_count + "r" * (len(table.header) - table.text_column_count)
    comments = [
        r"% Requires \usepackage{booktabs}.",
        *(f"% {_escape_latex(text)}" for text in (table.caption, *notes)),
    ]
    lines = rf"\begin{{tabular}}{{{alignments}}}", r"\toprule", header, r"\midrule", *body, r"\bottomrule"
    return "\n".join([*comments, *lines, r"\end{tabular}", ""])


def format_csv(frame: pd.DataFrame) -> str:
    """Return `frame` as CSV. Text that a spreadsheet would evaluate is prefixed with an apostrophe."""
    return frame.replace(r"^(\s*[-+=@])", r"'\1", regex=True).to_csv(index=False, lineterminator="\n")
