"""The CUDA back end: Triton kernels over PyTorch tensors. Only `devices.get_backend` imports it.

With ``TRITON_INTERPRET=1``, the same kernels run on CPU tensors in Triton's interpreter.
"""
