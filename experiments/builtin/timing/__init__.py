"""The time of single steps and of whole runs. Results: docs/benchmarks.md and docs/paper.md."""
