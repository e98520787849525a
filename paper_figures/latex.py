"""A table of strings as LaTeX, for the booktabs package. The first column names the rows."""

import pandas as pd

SYMBOLS = {"±": r"$\pm$", "×": r"$\times$", "−": "$-$", "<": "$<$", ">": "$>$"}
TO_LATEX = str.maketrans(SYMBOLS | {special: "\\" + special for special in "_%&#${}"})


def latex(table: pd.DataFrame) -> str:
    lines = [table.columns, *table.to_numpy()]
    header, *rows = (" & ".join(cell.translate(TO_LATEX) for cell in line) + r" \\" for line in lines)
    opening = rf"\begin{{tabular}}{{l{'r' * (table.shape[1] - 1)}}}"
    return "\n".join([opening, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", ""])
