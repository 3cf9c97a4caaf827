"""Bindings for the loss functions."""

from sampling.epilogue cimport SIGMOID
from training.losses cimport (
    ReconstructionLossJob, SoftmaxLossJob, run_reconstruction_loss_job, run_softmax_loss_job,
)


def compute_reconstruction_loss(
    preactivations, targets, epilogue, *, bint squared, deltas, losses=None
):
    cdef ReconstructionLossJob job
    job.preactivations = view_matrix(preactivations, "preactivations", ANY_SIZE, ANY_SIZE, READ)
    cdef Py_ssize_t row_count = job.preactivations.row_count
    cdef Py_ssize_t unit_count = job.preactivations.column_count
    job.targets = view_matrix(targets, "targets", row_count, unit_count, READ)
    job.deltas = view_matrix(deltas, "deltas", row_count, unit_count, WRITE)
    job.losses = view_floats(losses, "losses", row_count, WRITE)
    job.activation = parse_activation(epilogue)
    job.is_squared_error = squared
    if job.activation == SOFTPLUS or not (squared or job.activation == SIGMOID):
        raise ValueError(f"activation={epilogue[0]!r} is not supported with squared={squared}")
    cdef double work = <double>row_count * unit_count * EPILOGUE_COST
    launch_by_rows(run_reconstruction_loss_job, &job, sizeof(job), work, row_count)


def softmax_cross_entropy(logits, labels, *, deltas, losses=None):
    cdef SoftmaxLossJob job
    job.logits = view_matrix(logits, "logits", ANY_SIZE, ANY_SIZE, READ)
    cdef Py_ssize_t row_count = job.logits.row_count
    cdef Py_ssize_t class_count = job.logits.column_count
    job.labels = view_indices(labels, "labels", row_count, class_count)
    job.deltas = view_matrix(deltas, "deltas", row_count, class_count, WRITE)
    job.losses = view_floats(losses, "losses", row_count, WRITE)
    cdef double work = <double>row_count * class_count * EPILOGUE_COST
    launch_by_rows(run_softmax_loss_job, &job, sizeof(job), work, row_count)
