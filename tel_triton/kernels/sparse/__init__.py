r"""The sparse algorithm: each row walks its own paths, and no other node is visited.

At most splits the logit is outside the band, and the row goes one way. At a *fork*, or fractional
node, the logit is inside the band, and the row reaches both children. Only forks have a gradient.

Forward walks depth first, left before right, and writes the leaves and the forks that it meets to
the row's *track*. It then adds up the leaves on the track to get y. The tracks stay on the tape for
backward, so its work follows the forks and the leaves reached, and not the size of the tree.

An example
----------
One row, in a tree of depth 2. It forks at splits 0 and 2, and at split 1 it goes left:

                 split 0                      slot  the row's track
          0.75  /       \  0.25               0     3 leaves, 2 forks
         split 1         split 2              1     it covers leaves [0, 4)
       1 /     .     0.4 /     \ 0.6          2     leaf 0, probability 0.75   | leaves grow
    leaf 0   leaf 1   leaf 2   leaf 3         3     leaf 2, probability 0.10   | from the start
                                              4     leaf 3, probability 0.15   v
                                              ...
                                              -2    split 2, its logit         ^ forks grow
                                              -1    split 0, its logit         | from the end

Forward gives y = 0.75 · leaf_weight[0] + 0.10 · leaf_weight[2] + 0.15 · leaf_weight[3].

Backward has three stages:

1. Each leaf adds probability · grad_y to its weight's gradient, and finds its *mass*,
   m = probability · (grad_y · leaf_weight).
2. The *fold* reads the leaves and the forks from last to first, with a stack of masses. A fork's
   gradient depends only on its logit and on the masses of its two subtrees:

       read      stack, top first    the logit's gradient is from
       leaf 3    m3
       leaf 2    m2, m3
       split 2   m2 + m3             left = m2, right = m3
       leaf 0    m0, m2 + m3
       split 0   m0 + m2 + m3        left = m0, right = m2 + m3

3. Each fork adds its logit's gradient to the gradients of x, of its weights and of its bias.

When a track fills
------------------
A track has a fixed size. When it fills, that *leg* of the walk ends. The kernel uses what the track
holds, and starts the next leg from the root. That leg skips each subtree that is finished, and
writes a placeholder for it, a leaf of probability 0. The fold carries the subtree's mass over, so
that a fork gets its gradient once, in the leg where it ends. If each leg added to that gradient, it
would be a long sum that nearly cancels. Backward can use the tape only if one leg was enough.

Glossary
--------
fork         A split at which a row reaches both children.
track        The leaves and forks that one row reaches in one group of trees.
tape         The one buffer that forward leaves for backward. It holds all of forward's tracks.
slot         A place in a track. It holds one *record*, which is two words.
capacity     The number of slots in a track.
leg          As much of a walk as fits in a track. Most walks are one leg.
mass         Of a subtree: the sum over its leaves of probability · (grad_y · leaf_weight).
group        The consecutive trees that one program walks. A program is one warp, with a few rows.
sub-warp     The threads that compute a logit together.
parts        Partial sums of y or of grad_x, one for each group, in float32 or float64.
gate         The probe's votes, which tell a kernel whether to run. See `kernels/probe.py`.

Files
-----
forward.py       The forward kernel.
backward.py      The backward kernel.
walk.py          The walk, which fills the tracks.
fold.py          The fold, which turns the leaves' masses into the gradients of the forks' logits.
tracks.py        The layout of a program's tracks and of their masses.
traversal.py     The numbering of nodes, and a stack in registers, for the walk and the fold.
subwarp.py       How a warp loads rows and splits, and computes logits.
program.py       What a program owns, and how it reads and writes tiles of matrices.
plan.py          How rows and trees are divided among programs, and the sizes of their buffers.
launcher.py      The launches of a forward and of a backward pass.
touched.py       Which regions of the weights' gradients the tracks on a tape add to.
node_set.py      The set of nodes that rows reach, which gives each its row in a sparse gradient.
"""
