"""Figures and tables from the experiments' results. See `python -m paper_figures --help`.

An experiment is drawn by the module of the same name. The project's are in `builtin/`, in the same
folders as their experiments. Put your own in this folder. Each function that such a module may
define takes the results file as a DataFrame:

    draw(frame) -> Figure                   written to figures/NAME.png and .pdf
    draw_details(frame) -> Figure           written to figures/NAME_details.png and .pdf
    tables(frame) -> {title: DataFrame}     written to tables/TITLE.md and .tex

An experiment that needs only one table can have an entry in `summaries.py` instead.
"""
