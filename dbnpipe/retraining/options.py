"""The options of the retraining gate."""

import msgspec

from dbnpipe.errors import InputError, make_unknown_name_error

DEFAULT_TOLERANCE = 0.01
CLASSIFICATION_METRICS = ("log_loss", "brier", "error", "balanced_error", "auc")
REGRESSION_METRICS = ("rmse", "mae")
METRICS = (*CLASSIFICATION_METRICS, *REGRESSION_METRICS)
ABSOLUTE_METRICS = ("error", "balanced_error", "auc")  # `tolerance` is relative for the others


class GateOptions(msgspec.Struct, frozen=True):
    """What a candidate must pass.

    Attributes
    ----------
    tolerance : float
        The allowed increase of the loss, apart from sampling error.
    metric : str
        One of `METRICS`, or "" for the model's own.
    force : bool
        Whether to publish despite any problem, except one on the reference set.
    reference : str
        The location of a fixed dataset on which the candidate is compared too, or "".
    ignored_columns : tuple of str
        The columns whose distribution may change.
    """

    tolerance: float = DEFAULT_TOLERANCE
    metric: str = ""
    force: bool = False
    reference: str = ""
    ignored_columns: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not self.tolerance >= 0:  # also rejects NaN
            raise InputError(f"tolerance must be at least 0, got {self.tolerance}")
        if self.metric and self.metric not in METRICS:
            raise make_unknown_name_error("metric", self.metric, METRICS)
