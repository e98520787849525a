"""Figures and tables of the size of the layer against that of XGBoost."""
