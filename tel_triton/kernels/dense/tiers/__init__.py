"""What joins one tier of blocks to the next.

handover.py    The roots that go down, and the values that come up.
row_lists.py   Marks, row lists, and which rows a program takes.
visits.py      Compact lists, for deep trees, whose buffers do not grow as blocks × rows.
"""
