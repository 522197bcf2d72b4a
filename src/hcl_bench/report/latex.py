"""Table output as LaTeX: a booktabs table that fits the text width of an article."""

import re
from collections.abc import Sequence
from itertools import groupby

from hcl_bench.report.names import SETTINGS_QUALIFIER
from hcl_bench.report.tables import Table

ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}"}
    | {"*": "{*}", "±": r"$\pm$", "λ": r"$\lambda$", "→": r"$\to$", "\n": " "}
)
# These columns form the heading of a group of lines, by their format strings.
HEADING_FORMATS = dict.fromkeys(("Data", "Model", "Other settings", "Metric"), "{}") | {
    "Protocol": "protocol {}",
    "Target": "{} target",
}
NUMBER_COLUMNS = (
    *("Train", "Test", "Difference [95% CI]", "Test difference [95% CI]", "Paper", "Paper, test"),
)
BODY_COLUMNS = ("Variant", "Verdict", *NUMBER_COLUMNS)  # the Markdown and CSV files have the rest
MAX_UNWRAPPED_LENGTH = 25  # of a variant's name, in characters
MAX_FOOTNOTESIZE_LINES = 60  # of LaTeX source in the body; a longer table gets a smaller font
FOOTNOTES = {  # by the suffix of a verdict
    SETTINGS_QUALIFIER: ("$^*$", "Holds at these settings: the interval does not cover tuning."),
    " †": (r"$^\dagger$", "Not significant after Holm's correction over the whole table."),
}


def as_latex(table: Table) -> str:
    """Return `table` with a heading for each row of the report, and its variants below it."""
    if not table:
        return ""
    columns = [name for name in table[0] if name in BODY_COLUMNS]
    alignments = {name: "r" if name in NUMBER_COLUMNS else "l" for name in columns}
    if max(len(line["Variant"]) for line in table) > MAX_UNWRAPPED_LENGTH:
        alignments["Variant"] = r"p{0.26\linewidth}"

    def span_columns(text: str) -> str:
        # Without \rlap, the last column would receive all of the spare width.
        box = rf"\rlap{{\parbox[t]{{\linewidth}}{{\raggedright\strut {text}\strut}}}}"
        return rf"\multicolumn{{{len(columns)}}}{{@{{}}l}}{{{box}}} \\"

    body: list[str] = []
    for heading, group in groupby(table, _format_heading):
        lines = list(group)
        body += [r"\addlinespace[2pt]" if body else r"\midrule"]
        body += [span_columns(rf"\textit{{{heading}}}{_format_details(lines)}")]
        body += [" & ".join(_format_field(n, line[n]) for n in columns) + r" \\" for line in lines]
    footnotes = [
        span_columns(mark + text)
        for suffix, (mark, text) in FOOTNOTES.items()
        if any(suffix in line.get("Verdict", "") for line in table)
    ]
    font_size = r"\scriptsize" if len(body) > MAX_FOOTNOTESIZE_LINES else r"\footnotesize"
    specification = r"@{\extracolsep{\fill}}" + "".join(alignments.values()) + "@{}"
    return "\n".join(
        [
            r"% Requires \usepackage{booktabs}",
            "{" + font_size + r"\setlength{\tabcolsep}{2pt}\noindent",
            rf"\begin{{tabular*}}{{\linewidth}}{{{specification}}}",
            r"\toprule",
            " & ".join(name.translate(ESCAPES) for name in columns) + r" \\",
            *body,
            r"\bottomrule",
            *footnotes,
            r"\end{tabular*}}",
        ]
    )


def _format_heading(line: dict[str, str]) -> str:
    parts = (text.format(line[name]) for name, text in HEADING_FORMATS.items() if line.get(name))
    return ", ".join(parts).translate(ESCAPES)


def _format_details(lines: Sequence[dict[str, str]]) -> str:
    """Return the tuning and the seed count of a group of `lines`, in parentheses."""
    tuning, seeds = (
        " / ".join(dict.fromkeys(line[name] for line in lines if line.get(name)))
        for name in ("Tuning", "Seeds")
    )
    details = "; ".join(filter(None, (tuning, seeds and f"{seeds} seed{'s' * (seeds != '1')}")))
    return details and f" ({details})"


def _format_field(column: str, text: str) -> str:
    text = text.translate(ESCAPES)
    if column == "Verdict":
        for suffix, (mark, _) in FOOTNOTES.items():
            text = text.replace(suffix, mark)
    return re.sub(r"[-+](?=\d)", r"$\g<0>$", text) if column in NUMBER_COLUMNS else text
