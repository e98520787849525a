"""What the dense and the sparse algorithm share.

bitmasks.py   The bit masks that say which parts of a buffer hold anything.
chunks.py     Views of some rows and trees, for a job that is too large to run at once.
copies.py     Zeroing or rounding up to four tensors in one launch.
formula.py    A routing's formulas, run inside a kernel.
sums.py       Writing a kernel's result to a matrix, and adding partial sums in a fixed order.
"""
