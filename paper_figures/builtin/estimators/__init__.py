"""Tables of the estimators. The experiments with one table are in `paper_figures.summaries`."""
