"""Results files in, figures and tables out: `python -m paper_figures --help`.

Each experiment has a module of its name, with `draw(frame) -> Figure` and perhaps `tables(frame)`.
"""
