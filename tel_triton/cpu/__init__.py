"""The CPU backend: Numba kernels, and the threads that run them."""

import os

# Noted when the library is imported, since the first kernel may not be loaded until after a fork.
IMPORTING_PROCESS = os.getpid()
