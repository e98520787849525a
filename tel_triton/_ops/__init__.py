"""What connects the backends to PyTorch: autograd, torch.compile, torch.export and torch.func.

entry.py            Chooses how a call reaches its backend. Start here.
operators.py        The registered operators, and their stored schemas.
autograd.py         The autograd Functions, and the derivative formulas.
sparse_grad.py      Row-sparse gradients of the weights.
onnx_export.py      The layer in ONNX.
torch_internals.py  PyTorch's private API, behind plain names.
"""
