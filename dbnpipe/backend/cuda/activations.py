"""Elementwise functions of pre-activations, for use inside kernels."""

import triton
import triton.language as tl


@triton.jit
def exponentiate(x: tl.tensor) -> tl.tensor:
    """Unlike `tl.exp`, this spends no instructions on denormal results."""
    return tl.exp2(x * 1.4426950408889634)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + exponentiate(-x))


@triton.jit
def relu(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, 0.0, x)  # unlike tl.maximum, this keeps NaN


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    exponential = tl.exp(-tl.abs(x))
    # Adding 1 would round a small exponential away, so there the Taylor series of log1p is used.
    series = exponential * (1 - exponential * (1 / 2 - exponential * (1 / 3 - exponential / 4)))
    return relu(x) + tl.where(exponential < 0.04, series, tl.log(1 + exponential))


@triton.jit
def apply_activation(preactivations: tl.tensor, activation: tl.constexpr) -> tl.tensor:
    if activation == "sigmoid":
        means = sigmoid(preactivations)
    elif activation == "tanh":
        means = 2 * sigmoid(2 * preactivations) - 1
    elif activation == "relu":
        means = relu(preactivations)
    elif activation == "softplus":
        means = softplus(preactivations)
    else:
        means = preactivations
    return means


@triton.jit
def apply_derivative(deltas: tl.tensor, means: tl.tensor, activation: tl.constexpr) -> tl.tensor:
    """Multiply `deltas` by the derivative of the activation whose outputs are `means`."""
    if activation == "sigmoid":
        deltas *= means * (1 - means)
    elif activation == "tanh":
        deltas *= 1 - means * means
    elif activation == "relu":
        deltas *= (means > 0).to(tl.float32)
    return deltas


@triton.jit
def marginalize_units(preactivations: tl.tensor, activation: tl.constexpr) -> tl.tensor:
    """Return the log partition function of each Bernoulli, spin or Gaussian unit."""
    if activation == "sigmoid":
        terms = softplus(preactivations)
    elif activation == "tanh":
        terms = softplus(2 * preactivations) - preactivations
    else:  # the constant is log(2 pi) / 2
        terms = preactivations * preactivations / 2 + 0.9189385332046727
    return terms


@triton.jit
def subtract_log_partitions(new: tl.tensor, old: tl.tensor, activation: tl.constexpr) -> tl.tensor:
    """Return the difference of `marginalize_units` of two pre-activations."""
    if activation == "sigmoid":
        # log(a / b) is 2 * atanh(z) for z = (a - b) / (a + b), which here is at most 1 / 3.
        new_exponential = exponentiate(-tl.abs(new))
        old_exponential = exponentiate(-tl.abs(old))
        z = (new_exponential - old_exponential) / (2 + new_exponential + old_exponential)
        square = z * z
        series = 2 / 5 + square * (2 / 7 + square * (2 / 9 + square * (2 / 11)))
        differences = relu(new) - relu(old) + z * (2 + square * (2 / 3 + square * series))
    else:
        differences = marginalize_units(new, activation) - marginalize_units(old, activation)
    return differences
