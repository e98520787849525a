"""Benchmarks of the layer against dense PyTorch and an MLP.

The command `tel-triton speed`, the scripts in the repository's top-level kernels/ folder and the
experiments all measure with this package.

    baseline       the dense PyTorch and the MLP that the layer is compared with
    methods        what can be timed, and on which tensors
    accuracy       the comparison with float64 that comes before any timing
    timing         the time and peak memory of a call, eager or in a CUDA graph
    measure        all of those together: one row of results for each method, step and mode
    results        results files, and tables as Markdown
    environment    the device and the versions that a results file records
    provenance     the hash that ties results to a commit
    cli/           what every command does about bad paths, sizes and files
    user_data/     a user's own table, from --dataset FILE --target COLUMN
    training       a plain training loop
    offline        compiling the Triton kernels with no GPU
    speed          `tel-triton speed`, with speed_models, speed_summary and speed_figure
"""
