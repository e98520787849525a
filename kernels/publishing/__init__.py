"""What the commands in kernels/ need in order to present results. None of it needs a GPU.

suite_tables    the suite's targets as met or missed, and its other tables
suite_report    report.md and its plots
comparison      the layer beside dense PyTorch, for the README and the docs
pages           the generated parts of README.md and docs/benchmarks.md
readme_figure   the README's figure
"""
