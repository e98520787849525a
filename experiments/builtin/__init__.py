"""The project's experiments, in a folder for each subject.

A script's docstring gives its question, its protocol and its own columns. Every results file also
has the budget, each trial's settings, seed and `cpu_seconds`, and the device, versions and commit.
"""
