"""Each kernel of the CUDA back end, against NumPy and against the CPU back end."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, log_softmax, logsumexp, softmax

from dbnpipe import kernels
from dbnpipe.backend import (
    CPU,
    Conditioning,
    ConvolutionGeometry,
    Epilogue,
    GradientFactors,
    OptimizerStep,
)
from dbnpipe.backend.cpu import derive_key
from dbnpipe.backend.cuda import cublas
from dbnpipe.backend.cuda.rng import allocate_key_table, fill_key_table
from tests.support import numpy_reference as reference
from tests.support.embedding_reference import check_embedding_kernels

KEY = 0xF123456789ABCDEF


def draw_normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def create_conditioning(rng, row_count, unit_count, clamp=None):
    if clamp is None:
        clamp = np.where(rng.random((row_count, unit_count)) < 0.3, 1, np.nan).astype(np.float32)
    return Conditioning(
        clamp,
        betas=rng.random(row_count, np.float32),
        base_bias=draw_normal(rng, unit_count),
        row_seeds=rng.integers(2**64, size=row_count, dtype=np.uint64),
    )


def transfer_conditioning(conditioning, backend):
    return conditioning and Conditioning(*map(backend.to_device, conditioning))


def sample_on_both(cuda, shape, sample_units, conditioning):
    """Check that ``sample_units(backend, **outputs)`` matches the CPU, and return the means."""
    results = []
    for backend in (CPU, cuda):
        mean = backend.allocate_aligned(*shape)
        sample = backend.allocate_aligned(*shape)
        device_conditioning = transfer_conditioning(conditioning, backend)
        sample_units(backend, mean=mean, sample=sample, key=KEY, conditioning=device_conditioning)
        results.append([backend.to_host(mean), backend.to_host(sample)])
    assert_allclose(results[1], results[0], atol=2e-5)
    return results[1][0]


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("shape", [(1, 1, 1), (10, 1100, 21), (37, 50, 30), (300, 70, 250)])
def test_matmul_matches_numpy(cuda, rng, shape, is_transposed):
    row_count, input_count, output_count = shape
    x = draw_normal(rng, row_count, input_count)
    weights = draw_normal(rng, input_count, output_count) / np.float32(input_count**0.5)
    bias = draw_normal(rng, output_count)
    matrix = cuda.pack_matrix(weights.T if is_transposed else weights)
    matmul = matrix.matmul_transposed if is_transposed else matrix.matmul
    buffer = cuda.xp.full((row_count + 1, output_count + 1), np.nan, np.float32)
    matmul(cuda.to_device(x), bias=cuda.to_device(bias), mean=buffer[:-1, :-1])
    result = cuda.to_host(buffer)
    assert_allclose(result[:-1, :-1], x.astype(float) @ weights + bias, atol=2e-5)
    assert np.isnan(result[-1]).all() and np.isnan(result[:, -1]).all()


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(
    ("row_count", "input_count", "unit_count"),
    [(20, 300, 50), (100, 140, 330), (101, 141, 330), (300, 70, 1000), (1100, 40, 1030)],
)
def test_reduced_precisions_are_exact_for_small_integers(
    cuda, rng, row_count, input_count, unit_count, is_transposed
):
    x = rng.integers(2, size=(row_count, input_count)).astype(np.float32)
    weights = rng.integers(-8, 8, (input_count, unit_count)).astype(np.float32)
    matrix = cuda.pack_matrix(weights.T if is_transposed else weights)
    matrix.set_training_precision("float32")
    matrix = matrix.get_transposed() if is_transposed else matrix
    states = cuda.allocate_discrete_states(row_count, input_count).copy_(cuda.to_device(x))
    discrete_matrix = cuda.create_incremental_matmul(matrix, row_count)
    for operand, rows in [(matrix, x), (discrete_matrix, states), (discrete_matrix, x)]:
        out = cuda.allocate_aligned(row_count, unit_count)
        operand.matmul(cuda.to_device(rows), mean=out)
        assert_array_equal(cuda.to_host(out), x @ weights)


@pytest.mark.parametrize("row_count", [10, 600, 700])
def test_training_precision_bounds_the_error(cuda, rng, monkeypatch, row_count):
    tolerance = 2e-3
    monkeypatch.setattr(cublas, "MIN_MULTIPLY_ADDS", 700 * 100 * 128)
    monkeypatch.setattr(cublas, "MIN_GRADIENT_MULTIPLY_ADDS", 700 * 100 * 128)
    x = draw_normal(rng, row_count, 100)
    weights = draw_normal(rng, 100, 128)
    matrix = cuda.pack_matrix(weights)
    matrix.set_training_precision("float32")
    out = cuda.allocate_aligned(row_count, 128)
    matrix.matmul(cuda.to_device(x), mean=out)
    expected = x.astype(float) @ weights
    assert np.linalg.norm(cuda.to_host(out) - expected) < tolerance * np.linalg.norm(expected)

    scales = [-0.5, cuda.xp.full(row_count, 1.5, np.float32)]
    cuda.accumulate_gradient(
        matrix, [GradientFactors(cuda.to_device(x), out, scale) for scale in scales]
    )
    expected = weights + x.T.astype(float) @ cuda.to_host(out)
    assert np.linalg.norm(matrix.to_numpy() - expected) < tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize("is_conditioned", [False, True])
@pytest.mark.parametrize(
    "epilogue",
    [
        Epilogue("sigmoid", "bernoulli"),
        Epilogue("tanh", "spin"),
        Epilogue("identity", "gaussian"),
        Epilogue("relu", "rectified"),
        Epilogue("softplus", "uniform"),
        Epilogue("relu", "dropout", 0.7),
    ],
)
def test_epilogue_draws_the_same_samples_as_the_cpu(cuda, rng, epilogue, is_conditioned):
    values = 2 * draw_normal(rng, 9, 45)
    row_biases = draw_normal(rng, 9, 45)

    def sample_units(backend, **outputs):
        bias = backend.to_device(row_biases)
        backend.apply_epilogue(backend.to_device(values), epilogue, bias=bias, **outputs)

    conditioning = create_conditioning(rng, 9, 45) if is_conditioned else None
    sample_on_both(cuda, values.shape, sample_units, conditioning)


@pytest.mark.parametrize("activation", ["identity", "sigmoid", "tanh", "relu"])
def test_backward_epilogue_matches_the_cpu(cuda, rng, activation):
    deltas, means = draw_normal(rng, 2, 5, 20)

    def sample_units(backend, **outputs):
        backend.apply_epilogue(
            backend.to_device(deltas),
            Epilogue(activation, "dropout", 0.5),
            forward_output=backend.to_device(means),
            **outputs,
        )

    sample_on_both(cuda, deltas.shape, sample_units, None)


def test_key_table_matches_derive_key(cuda):
    table = allocate_key_table(200, cuda.device)
    for seed, counter in [(0, 1), (2**64 - 1, 2**40)]:
        fill_key_table(table, seed, counter)
        expected = [derive_key(seed, counter + index) for index in range(200)]
        assert cuda.to_host(table[:, 0]).view(np.uint64).tolist() == expected


@pytest.mark.parametrize("activation", ["sigmoid", "tanh", "identity"])
def test_log_partition_matches_numpy_and_the_cpu(cuda, rng, activation):
    values = 3 * draw_normal(rng, 3, 1100)
    exact_values = values.astype(float)
    expected = {
        "sigmoid": np.logaddexp(0, exact_values),
        "tanh": np.logaddexp(exact_values, -exact_values),
        "identity": (exact_values**2 + np.log(2 * np.pi)) / 2,
    }[activation].sum(axis=1)
    epilogue = Epilogue(activation)
    actual = cuda.compute_log_partition(cuda.to_device(values), epilogue)
    assert_allclose(cuda.to_host(actual), expected, rtol=2e-6)

    conditioning = create_conditioning(rng, *values.shape)
    actual = cuda.compute_log_partition(
        cuda.to_device(values), epilogue, conditioning=transfer_conditioning(conditioning, cuda)
    )
    expected = CPU.compute_log_partition(values, epilogue, conditioning=conditioning)
    assert_allclose(cuda.to_host(actual), expected, rtol=5e-6)


@pytest.mark.parametrize("is_conditioned", [False, True])
def test_categorical_units_match_numpy_and_the_cpu(cuda, rng, is_conditioned):
    group_ends = np.cumsum([3, 1, 70, 2, 5, 4])
    values = 2 * draw_normal(rng, 4, group_ends[-1])
    clamp = np.full_like(values, np.nan)
    clamp[::2, :3] = [0, 1, 0]
    log_partitions = {backend: backend.xp.empty(4) for backend in (CPU, cuda)}

    def sample_units(backend, **outputs):
        backend.sample_categorical(
            backend.to_device(values), group_ends, log_partitions=log_partitions[backend], **outputs
        )

    conditioning = create_conditioning(rng, *values.shape, clamp) if is_conditioned else None
    means = sample_on_both(cuda, values.shape, sample_units, conditioning)
    assert_allclose(cuda.to_host(log_partitions[cuda]), log_partitions[CPU], atol=1e-5)
    if not is_conditioned:
        groups = np.split(values, group_ends[:-1], axis=1)
        assert_allclose(means, np.hstack([softmax(group, 1) for group in groups]), atol=1e-6)
        expected = sum(logsumexp(group, 1) for group in groups)
        assert_allclose(cuda.to_host(log_partitions[cuda]), expected, atol=1e-5)


@pytest.mark.parametrize("is_conditioned", [False, True])
def test_pooled_units_match_numpy_and_the_cpu(cuda, rng, is_conditioned):
    values = draw_normal(rng, 4, 2 * 9 * 3)
    clamp = np.full_like(values, np.nan)
    clamp[0, :27] = np.arange(27) == 4
    log_partitions = {backend: backend.xp.empty(4) for backend in (CPU, cuda)}

    def sample_units(backend, **outputs):
        backend.sample_pooled(
            backend.to_device(values), 9, 3, log_partitions=log_partitions[backend], **outputs
        )

    conditioning = create_conditioning(rng, *values.shape, clamp) if is_conditioned else None
    means = sample_on_both(cuda, values.shape, sample_units, conditioning)
    assert_allclose(cuda.to_host(log_partitions[cuda]), log_partitions[CPU], atol=1e-5)
    if not is_conditioned:
        weights = np.exp(values.reshape(4, 2, 9, 3))
        expected = weights / (1 + weights.sum(axis=2, keepdims=True))
        assert_allclose(means, expected.reshape(4, -1), atol=1e-6)


@pytest.mark.parametrize("epilogue", [Epilogue("sigmoid", "bernoulli"), Epilogue("tanh", "spin")])
def test_sequential_scan_matches_the_cpu(cuda, rng, epilogue):
    values = draw_normal(rng, 2, 7)
    weights = draw_normal(rng, 7, 7)
    states = (rng.random((2, 7)) < 0.5).astype(np.float32)

    def sample_units(backend, **outputs):
        matrix = backend.pack_matrix(weights)
        matrix.symmetrize()
        inputs = map(backend.to_device, (values, states))
        matrix.sample_sequentially(*inputs, epilogue, **outputs)

    sample_on_both(cuda, values.shape, sample_units, create_conditioning(rng, 2, 7))


@pytest.mark.parametrize("class_count", [1, 10, 1500])
def test_softmax_cross_entropy_matches_numpy(cuda, rng, class_count):
    logits = 30 * draw_normal(rng, 3, class_count)
    labels = rng.integers(class_count, size=3)
    deltas = cuda.to_device(logits)
    losses = cuda.xp.empty(3, np.float32)
    cuda.softmax_cross_entropy(deltas, cuda.to_device(labels), deltas=deltas, losses=losses)
    expected = softmax(logits, 1) - np.eye(class_count)[labels]
    assert_allclose(cuda.to_host(deltas), expected, atol=1e-5)
    expected = -log_softmax(logits.astype(float), 1)[range(3), labels]
    assert_allclose(cuda.to_host(losses), expected, atol=2e-5)


@pytest.mark.parametrize("squared", [False, True])
def test_reconstruction_loss_matches_numpy(cuda, rng, squared):
    logits = 4 * draw_normal(rng, 3, 1100)
    targets = rng.random(logits.shape, np.float32)
    deltas = cuda.to_device(logits)
    losses = cuda.xp.empty(3, np.float32)
    cuda.compute_reconstruction_loss(
        deltas,
        cuda.to_device(targets),
        Epilogue("sigmoid"),
        squared=squared,
        deltas=deltas,
        losses=losses,
    )
    means = expit(logits.astype(float))
    errors = means - targets
    terms = errors**2 if squared else np.logaddexp(0, logits) - logits * targets
    assert_allclose(cuda.to_host(losses), terms.sum(axis=1), rtol=1e-5)
    expected = 2 * errors * means * (1 - means) if squared else errors
    assert_allclose(cuda.to_host(deltas), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("moment_count", "is_rms_rule"), [(0, False), (1, False), (2, False), (1, True), (2, True)]
)
def test_optimizer_steps_match_the_cpu(cuda, rng, moment_count, is_rms_rule):
    weights = draw_normal(rng, 70, 37)
    bias = draw_normal(rng, 37)
    inputs = draw_normal(rng, 150, 70)
    deltas = draw_normal(rng, 150, 37)
    row_scales = rng.random(150, np.float32)
    results = []
    for backend in (CPU, cuda):
        x, d, scales = map(backend.to_device, (inputs, deltas, row_scales))
        factors = [GradientFactors(x[:3], d[:3], -0.5), GradientFactors(x, d, scales)]
        parameters = [backend.pack_matrix(weights), backend.to_device(bias.copy())]
        parameters += [backend.pack_matrix(weights), backend.to_device(bias.copy())]
        gradients = [factors, factors, backend.pack_matrix(weights[::-1]), d[0]]
        moments = [[backend.zeros_like(item) for _ in range(moment_count)] for item in parameters]
        for step_count in (1, 2):
            step = OptimizerStep(0.1, 0.01, 0.9, 0.999, step_count, 0.05, is_rms_rule=is_rms_rule)
            pairs = zip(parameters, gradients, strict=True)
            backend.apply_optimizer_steps(step, zip(pairs, moments, strict=True))
        results.append(list(map(backend.copy_to_host, parameters)))
    for expected, actual in zip(*results, strict=True):
        assert_allclose(actual, expected, atol=1e-4)


def test_column_norm_operations_match_numpy(cuda, rng):
    weights = draw_normal(rng, 20, 7)
    norms = np.linalg.norm(weights, axis=0)
    matrix = cuda.pack_matrix(weights)
    assert_allclose(cuda.to_host(matrix.compute_squared_column_norms()), norms**2, rtol=1e-5)
    matrix.clip_column_norms(4.5)
    assert_allclose(matrix.to_numpy(), weights * np.minimum(4.5 / norms, 1), rtol=1e-5)


@pytest.mark.parametrize(("pool_size", "unpooled"), [(1, False), (2, False), (2, True)])
def test_convolution_matches_numpy_and_the_cpu(cuda, rng, pool_size, unpooled):
    image_shape = (9, 8, 2)
    images = draw_normal(rng, 3, 9 * 8 * 2)
    weights = draw_normal(rng, 5, 3 * 3 * 2)
    expected = reference.convolve(images, weights, image_shape, 3, pool_size, unpooled)
    deltas = draw_normal(rng, *expected.shape)
    results = []
    for backend in (CPU, cuda):
        plan = backend.plan_convolution(
            ConvolutionGeometry(image_shape, (3, 3), pool_size=pool_size, unpooled=unpooled)
        )
        filters = backend.pack_matrix(weights)
        x, d = map(backend.to_device, (images, deltas))
        features, argmax_indices = (backend.allocate_aligned(*d.shape) for _ in range(2))
        plan.convolve(filters, argmax_indices, x, mean=features)
        assert_allclose(backend.to_host(features), expected, atol=2e-5)
        input_gradient = backend.allocate_aligned(*x.shape)
        plan.convolve_transposed(filters, argmax_indices, d, mean=input_gradient)
        plan.accumulate_filter_gradient(filters, argmax_indices, x, d, 0.5)
        results.append([backend.to_host(input_gradient), filters.to_numpy()])
    for expected_values, actual_values in zip(*results, strict=True):
        assert_allclose(actual_values, expected_values, atol=1e-4)


def test_warp_matches_numpy(cuda, rng):
    image = rng.random((6, 5, 2), np.float32)
    y, x = rng.uniform(-2, 7, (2, 1, 30)).astype(np.float32)
    out = cuda.allocate_aligned(1, 60)
    rows = cuda.to_device(image.reshape(1, -1))
    cuda.warp_images(rows, image.shape, cuda.to_device(y), cuda.to_device(x), out)
    assert_allclose(
        cuda.to_host(out)[0], reference.warp_image(image, y[0], x[0]).ravel(), atol=1e-5
    )


def test_kernels_reject_wrong_shapes_and_dtypes(cuda):
    matrix = cuda.create_matrix(4, 3)
    x = cuda.allocate_aligned(2, 4)
    with pytest.raises(ValueError, match=r"mean has shape \(2, 4\), expected \(2, 3\)"):
        matrix.matmul(x, mean=x)
    with pytest.raises(TypeError, match="x must be a float32 tensor"):
        matrix.matmul(x.double())
    with pytest.raises(ValueError, match="contiguous rows"):
        matrix.matmul(cuda.allocate_aligned(4, 2).T)


def test_public_elementwise_kernels_return_tensors(cuda):
    values = np.linspace(-30, 30, 240).reshape(2, 3, 40)
    tensor = cuda.to_device(values)
    for kernel, expected in [
        (kernels.sigmoid, expit(values)),
        (kernels.softplus, np.logaddexp(0, values)),
    ]:
        result = kernel(tensor)
        assert (result.device, result.dtype) == (tensor.device, torch.float32)
        assert_allclose(cuda.to_host(result), expected, rtol=5e-6)
    samples = kernels.sample_bernoulli(cuda.to_device(expit(values / 10)), seed=3)
    assert_array_equal(cuda.to_host(samples), kernels.sample_bernoulli(expit(values / 10), seed=3))
    with pytest.raises(ValueError, match=r"p must be in \[0, 1\]"):
        kernels.sample_bernoulli(tensor)


@pytest.mark.parametrize(
    ("chain_count", "step_count", "scale"), [(3, 2, 1), (32, 0, 1), (32, 52, 1), (32, 3, 1e5)]
)
def test_public_gibbs_matches_the_cpu(cuda, rng, chain_count, step_count, scale):
    # These weights are exact in float16 at scale 1, and overflow it at the larger scale.
    weights = scale * rng.integers(-16, 16, (11, 6)) / 16
    visible = rng.integers(2, size=(chain_count, 11))
    biases = (draw_normal(rng, 11), draw_normal(rng, 6))
    start = cuda.to_device(visible.astype(np.float32))
    samples = kernels.gibbs(start, cuda.to_device(weights), *biases, steps=step_count, seed=1)
    expected = kernels.gibbs(visible, weights, *biases, steps=step_count, seed=1)
    assert_array_equal(cuda.to_host(samples), expected)
    assert_array_equal(cuda.to_host(start), visible)


@pytest.mark.parametrize("shape", [(1, 3, 1), (70, 4, 5), (9, 3, 16)])
def test_embedding_kernels_match_numpy(cuda, rng, shape):
    check_embedding_kernels(cuda, rng, *shape)


@pytest.mark.parametrize("block_size", [1, 3, 5])
def test_row_swap_selects_the_same_rows_as_the_cpu(cuda, rng, block_size):
    expected = draw_normal(rng, 11, 1030)
    rows = cuda.to_device(expected)
    cuda.swap_random_rows(rows, block_size, KEY)
    CPU.swap_random_rows(expected, block_size, KEY)
    assert_array_equal(cuda.to_host(rows), expected)
