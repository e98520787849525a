"""Results files in, figures and tables out: `python -m paper_figures --help`.

An experiment with a figure has a module of its name, with `draw(frame) -> Figure` and perhaps `tables(frame)`.
One with only a table has an entry in `summaries.py`.
"""
