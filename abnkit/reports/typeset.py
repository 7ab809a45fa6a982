"""Writes tables in Markdown and LaTeX, for a README or a paper."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

_LATEX = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    # Without braces, LaTeX would read these as arguments of the \\ before them.
    **{sign: f"{{{sign}}}" for sign in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "±": r"$\pm$",
}
_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;"}
_FORMULA = re.compile(r"((?<!\\)\$[^$%#&]+(?<!\\)\$)")


class PaperTable(NamedTuple):
    """As in Matplotlib, the caption and header may hold `$formulas$`, and `\\$` is a dollar sign.

    Every character of the body stays text.
    """

    caption: str
    header: Sequence[str]
    body: Sequence[Sequence[str]]
    left_columns: int  # how many columns name the row, and so are aligned left


def markdown_table(table: PaperTable) -> str:
    def text(words: str) -> str:
        return re.sub(r"[\\`*_\[\]|$~#!&<>]", lambda m: _ENTITIES.get(m[0], f"\\{m[0]}"), words)

    def formula(source: str) -> str:
        """Replaces the signs that would start an HTML tag or end a table's cell."""
        return source.translate(str.maketrans({"<": r"\lt ", ">": r"\gt ", "|": r"\vert "}))

    caption, header, body = _escaped(table, text, formula)
    rule = ["---" if column < table.left_columns else "--:" for column in range(len(header))]
    lines = "".join(f"| {' | '.join(line)} |\n" for line in (header, rule, *body))
    return f"Table: {caption}\n\n{lines}"


def latex_table(table: PaperTable, name: str) -> str:
    """Returns a `table` environment with the label `tab:name`. It needs the booktabs package."""

    def text(words: str) -> str:
        return re.sub("-(?=-)", "-{}", words.translate(str.maketrans(_LATEX)))

    caption, header, body = _escaped(table, text, str)
    first, *others = (" & ".join(line) + r" \\" for line in (header, *body))
    columns = "l" * table.left_columns + "r" * (len(header) - table.left_columns)
    lines = [
        *(r"\begin{table}", r"\centering", rf"\caption{{{caption}}}", rf"\label{{tab:{name}}}"),
        *(rf"\begin{{tabular}}{{{columns}}}", r"\toprule", first, r"\midrule", *others),
        *(r"\bottomrule", r"\end{tabular}", r"\end{table}", ""),
    ]
    return "\n".join(lines)


def _escaped(
    table: PaperTable, text: Callable[[str], str], formula: Callable[[str], str]
) -> tuple[str, list[str], list[list[str]]]:
    def label(words: str) -> str:
        parts = enumerate(_FORMULA.split(_on_one_line(words)))
        return "".join(formula(p) if i % 2 else text(p.replace(r"\$", "$")) for i, p in parts)

    body = [[text(_on_one_line(cell)) for cell in line] for line in table.body]
    return label(table.caption), list(map(label, table.header)), body


def _on_one_line(text: str) -> str:
    return " ".join(re.sub(r"[\x00-\x1f\x7f]", " ", text).split())
