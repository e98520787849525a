"""A user's own table, which the commands take as `--dataset FILE --target COLUMN`.

cells      the file's header and cells, as text
values     a column's text as numbers or labels, by the estimators' rules
target     the column to predict, as classes or numbers
table      all of those together, with the hash by which the journal knows a table
encoding   the layer's inputs, which depend on the training rows alone
"""
