"""The layer as a transformer's feed-forward block. Results: docs/transformer.md.

transformer   the experiment: which runs are made
sizes         the models, the blocks and the lengths of the runs, for a CPU and for a GPU
trial         one run: training a model for some steps or seconds, and scoring it
blocks        the feed-forward blocks that are compared
"""
