"""A table of strings as Markdown, or as LaTeX for the booktabs package. The first column names the rows."""

import pandas as pd

TO_LATEX = str.maketrans({"_": r"\_", "%": r"\%", "±": r"$\pm$", "×": r"$\times$", "−": "$-$", "<": "$<$"})


def markdown(table: pd.DataFrame) -> str:
    rule = ["---"] + ["---:"] * (table.shape[1] - 1)
    return "".join(f"| {' | '.join(row)} |\n" for row in [table.columns, rule, *table.to_numpy()])


def latex(table: pd.DataFrame) -> str:
    header, *rows = (" & ".join(row).translate(TO_LATEX) + r" \\" for row in [table.columns, *table.to_numpy()])
    opening = rf"\begin{{tabular}}{{l{'r' * (table.shape[1] - 1)}}}"
    return "\n".join([opening, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", ""])
