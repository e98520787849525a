"""Where rows go in the trees, and how sparse that is.

paths.py          Every leaf's probability, or a list of the nodes that each row reaches.
gathered_dots.py  The logits of such a list, in little memory.
sparsity.py       Counts of reached leaves, the entropy penalty, and the sparsity report.
"""
