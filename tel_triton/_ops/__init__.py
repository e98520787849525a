"""What connects the backends to PyTorch: autograd, torch.compile, torch.export and torch.func.

entry.py            Chooses how a call reaches its backend. Start here.
operators.py        The registered operators, and their stored schemas.
autograd.py         The autograd Functions, and the derivative formulas.
sparse_grad.py      Row-sparse gradients of the weights.
onnx_export.py      The layer in ONNX.
fx_tracing.py       The layer and the public functions under `torch.fx.symbolic_trace`.
flops.py            What `FlopCounterMode` counts for the operators.
torch_internals.py  PyTorch's private API, behind plain names.
"""
