"""The figures and tables of `experiments.builtin`, in the same folders."""
