"""Compiling and launching kernels on the current GPU. Nothing here knows about the algorithms.

device.py     The GPU, as Triton's driver describes it.
job.py        Everything that decides how a call is launched, with the tuned settings.
jit.py        The kernels' decorator, and the small helpers that all kernels and launchers use.
compiler.py   Asking the compiler which launch options fit the GPU.
replay.py     Launching a kernel, and recording a pass's launches so as to replay them.
script.py     A recorded pass, and how it runs on new tensors.
"""
