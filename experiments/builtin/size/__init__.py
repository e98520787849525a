"""The size of the layer against that of XGBoost. Results: docs/paper.md."""
