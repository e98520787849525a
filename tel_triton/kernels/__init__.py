"""The Triton backends, which compute the layer on a GPU by one of two algorithms.

The dense algorithm takes tiles of rows through 64-node subtrees (blocks) on tensor cores. In the
sparse algorithm, each row walks only the paths that it reaches.

    backend.py    What `dispatch` calls. Start here.
    choice.py     Which algorithms a call may take.
    passes.py     A forward or backward pass, by one algorithm or by whichever the probe picks.
    probe.py      The choice between the algorithms on the device, where shapes cannot decide it.
    guard.py      Checks that the dense kernels compile, fit the GPU and give the right results.
    tape_size.py  The size of the tape.
    tuned.json    For each GPU, the tuned settings that differ from the defaults.
    sparse_grad.py
                  Row-sparse gradients of the weights, for `sparse_grad=True`.
    adam.py       The kernel of `LazyAdam`.
    steering.py   The kernels of `target_leaves`.
    dense/        The dense algorithm.
    sparse/       The sparse algorithm.
    common/       What the two algorithms share.
    runtime/      Compiling and launching kernels on the present GPU.

The rules of the choice are in choice.py. Its tuned thresholds are the `Settings` in
runtime/job.py, and `Plan.break_even` in dense/plan.py turns those into the probe's threshold.

Both algorithms use these words:

    tape    The one buffer that forward leaves for backward. The dense algorithm keeps its packed
            inputs and its row lists there, and the sparse one a *track* for each row.
    part    A partial sum of y or of grad_x, which is stored apart and added in a fixed order.
    pitch   The distance between the rows of a matrix, in elements.

Imports point down this list of folders. This file imports nothing, so that the package can be
imported without Triton.
"""
