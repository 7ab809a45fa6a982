"""Tables of text for a paper or a README, in which every character stays what it is."""

import re
from collections.abc import Sequence

_LATEX = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{sign: f"{{{sign}}}" for sign in "[]*"},  # which would be arguments of the \\ before them
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
}
_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;"}


def markdown_table(title: str, lines: Sequence[Sequence[str]], labels: int) -> str:
    """The first line is the header. The first `labels` columns are aligned left."""

    def text(words: str) -> str:
        return re.sub(
            r"[\\`*_\[\]|$~#!&<>]", lambda m: _ENTITIES.get(m[0], f"\\{m[0]}"), _flat(words)
        )

    header, *body = ([text(cell) for cell in line] for line in lines)
    rule = ["---" if column < labels else "--:" for column in range(len(header))]
    table = "".join(f"| {' | '.join(line)} |\n" for line in (header, rule, *body))
    return f"Table: {text(title)}\n\n{table}"


def latex_table(title: str, lines: Sequence[Sequence[str]], labels: int) -> str:
    """The same as a `table` environment that needs no package."""

    def text(words: str) -> str:
        return re.sub("-(?=-)", "-{}", _flat(words).translate(str.maketrans(_LATEX)))

    header, *body = (" & ".join(map(text, line)) + r" \\" for line in lines)
    columns = "l" * labels + "r" * (len(lines[0]) - labels)
    start = [r"\begin{table}", r"\centering", rf"\caption{{{text(title)}}}"]
    table = [rf"\begin{{tabular}}{{{columns}}}", r"\hline", header, r"\hline", *body, r"\hline"]
    return "\n".join([*start, *table, r"\end{tabular}", r"\end{table}", ""])


def _flat(text: str) -> str:
    return " ".join(re.sub(r"[\x00-\x1f\x7f]", " ", text).split())
