"""From the user's table to the layer's inputs. Nothing here imports the estimators.

A table takes three forms on the way:

    table    the user's values, as named NumPy columns                      frames
    matrix   float64 [rows, columns]: numbers, category codes and NaN       columns
    inputs   [rows, encoded features], each a function of one column        encoding

In `fit`, `column_types` decides how each column is read, with `quantities`, `thousands` and `dates`
for quantities, and `spelling` and `categories` for labels. `dataset` puts the rows in a canonical
order. `features` then chooses the encoded features, with `numeric_features`, `target_encoding`
and `screening`.
"""
