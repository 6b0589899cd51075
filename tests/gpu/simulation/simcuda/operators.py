"""Operators whose CUDA kernel does more than the CPU's: only CUDA's softmax turns fp16 into fp32 itself."""

import torch

_library = torch.library.Library("aten", "IMPL")


def _forward(operator):
    def kernel(x, dim, half_to_float):
        x = x.float() if half_to_float else x
        return operator.out(x, dim, False, out=x.new_empty(x.shape))

    return kernel


def _backward(operator, out_name):
    def kernel(grad, output, dim, input_dtype):
        result = operator.out(grad, output, dim, grad.dtype, **{out_name: grad.new_empty(grad.shape)})
        return result.to(input_dtype)

    return kernel


def install():
    aten = torch.ops.aten
    kernels = {
        "_softmax": _forward(aten._softmax),
        "_log_softmax": _forward(aten._log_softmax),
        "_softmax_backward_data": _backward(aten._softmax_backward_data, "grad_input"),
        "_log_softmax_backward_data": _backward(aten._log_softmax_backward_data, "out"),
    }
    for name, kernel in kernels.items():
        _library.impl(name, kernel, "CUDA")
