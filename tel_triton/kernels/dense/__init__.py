r"""The dense algorithm: 64 rows through 64 nodes at a time, on tensor cores.

It evaluates every node of a subtree, reached or not, which turns the work into matrix products.
Routing happens between two products, in the registers that hold the first one's result.

The algorithm
-------------
Trees are cut into *blocks* of 64 leaves. The blocks that start at one level form a *tier*, and a
leaf of one tier is the root of a block in the next. Only the top tier may be lower than 6 levels,
and then several trees share a block. For example, trees of depth 8:

    top tier,        /\       /\     ...     one block holds the tops of 16 trees
    height 2        /__\     /__\
                   | | | |                   down: the probability of each root
                   v v v v                   up, in backward: the value of each root
    last tier,   /\  /\  /\  /\      ...     4 blocks for each tree, and for each block
    height 6    /__\/__\/__\/__\             a list of the rows that reach it

A kernel is launched once for each tier. A program takes some of one block's rows, in *tiles* of 64,
and other programs take the rest. Each matrix below is one tile's. Forward goes down the tiers:

    logits      = x @ split.T + bias                 [64 rows, 64 splits]
    probability = descend(logits, root)              [64 rows, 64 leaves]
    y          += probability @ leaf                 in the last tier; others store roots

Backward routes again, and comes up the tiers:

    grad_leaf  += probability.T @ grad_y             in the last tier
    values      = grad_y @ leaf.T                    in the last tier; others load values
    grad_logits = ascend(values)                     [64 rows, 64 splits]
    grad_x     += grad_logits @ split
    grad_split += grad_logits.T @ x

As the trees harden, a row reaches fewer blocks of the last tier. Their row lists shrink, and so
does the work. Past depth 12, a row reaches so few of them that buffers of blocks × rows would be
nearly empty, and would not fit. Such a job has *compact* lists.

Glossary
--------
block       64 leaves and the splits above them: one subtree of height 6, or several lower ones.
column      One of a block's 64 splits, or of its 64 leaves, as a column of a matrix product.
tier        The blocks that start at one level of the trees.
tile        64 rows of x, or 64 entries of a row list.
row list    The rows that reach a block of the last tier. It is made from *marks*, one bit for
            each row and block.
visit       A row and a block of the last tier that it reaches.
compact     Of lists, and their plan: the last tier's buffers have an entry for each visit only.
position    logit / gamma + 1/2, so that smooth-step's band is the interval from 0 to 1.
value       Of a node, for one row: the mean of grad_y · leaf_weight over the leaves below it,
            weighted by their probabilities given that the node is reached.
side        The splits with x, or the leaves with y: what comes before routing, or after it.
fused       A side is fused if the forward and backward kernels multiply it themselves. One that
            is too wide for their registers is *unfused*, and goes to a separate matmul.
held        A fused side is held if a program loads its weights once, before its loop.
streamed    Wide splits in deep trees are fused but not held: a program reads them again for each
            tile, 64 features at a time. Unlike a matmul, that can follow row lists.
            Backward also streams unfused leaves of up to 256 outputs, for their values alone.
group       Trees whose outputs are computed together: all of them with `sum_trees`, and otherwise
            one tree, or those that share a block.
piece       One of up to three bfloat16 numbers that add up to a float32.
packed      Cut into pieces and padded, as [rows, pieces, width].
part        One block's contribution to y or to grad_x.
pitch       The width of a part or of grad_x in memory. It is padded to a multiple of 4.
chunk       The rows and trees that fit the workspace at once. Most jobs are one chunk.
tape        The one buffer that forward leaves for backward. `Plan.forward_buffers` lie in it.
round       One launch of a deterministic backward, over some blocks and rows.
gate        The probe's verdict, in device memory. A kernel exits at once if the probe has chosen
            the sparse algorithm, or if compact lists have overflowed and given way to it.

The files, in reading order
---------------------------
forward.py, backward.py   The two kernels.
logits.py                 Their first stage: a tile's logits, from held, streamed or unfused splits.
routing.py                From logits down to probabilities, and from values up to gradients.
layout.py                 Which thread holds which node, so that routing stays in registers.
tiers/                    What joins the tiers: roots and values, row lists, and visits.
tiles.py                  Loads and stores in the layouts of the tensor cores.
bf16x3.py                 Float32 products from bfloat16 pieces.
packing.py                The kernels that pack the inputs.
matmul.py                 The matmul of an unfused side.
plan.py                   On the host: what is fused, the tiers, the buffers and the chunks.
buffers.py                On the host: cutting the buffers out of one allocation.
options.py                On the host: each launch's tiles per program and compiler options.
deterministic.py          On the host: the size of a round.
launcher.py               On the host: the launches, in order.
"""
