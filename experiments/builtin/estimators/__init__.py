"""The scikit-learn estimators, untuned. Results: docs/estimators.md."""
