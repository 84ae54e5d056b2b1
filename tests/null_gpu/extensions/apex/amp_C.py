"""Stands in for apex's Adam, with the checks of its C++."""

import torch

from tests.null_gpu import calls


def multi_tensor_adam(chunk_size, noop_flag, tensor_lists, lr, beta1, beta2, eps, step, mode, bias_correction, decay):
    calls["apex.adam"] += 1
    assert (noop_flag.dtype, noop_flag.is_cuda, type(step), mode, bias_correction) == (torch.int32, True, int, 1, 1)
    for tensors in zip(*tensor_lists, strict=True):
        assert all(x.is_cuda and x.is_contiguous() and x.dtype == torch.float32 for x in tensors)
        grad, weight, first, second = tensors
        first.lerp_(grad, 1 - beta1)
        second.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        # In place, in the gradient's memory, because the real kernel allocates nothing.
        denominator = grad.copy_(second).div_(1 - beta2**step).sqrt_().add_(eps)
        weight.mul_(1 - lr * decay).addcdiv_(first, denominator, value=-lr / (1 - beta1**step))
