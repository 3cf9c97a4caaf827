"""The settings of the anomaly detector."""

from dataclasses import dataclass
from typing import Any

from dbnpipe.settings.fields import Count, SettingsDict, Size, declare_setting


@dataclass(repr=False, eq=False)
class AnomalySettings:
    """The parameters of `AnomalyDetector`."""

    n_components: Size = declare_setting(
        48, "The number of hidden units of the RBM that models dependencies.", kw_only=False
    )
    n_steps: Count = declare_setting(
        1000,
        "The number of training steps of the RBM, on 64 rows each. It is rounded up to whole "
        "epochs, of which there are at most 50.",
    )
    max_samples: Count = declare_setting(
        20_000, "The most rows to learn from. More rows are subsampled at random."
    )
    data: SettingsDict | None = declare_setting(
        None,
        "Column overrides, with the same keys as for the other estimators, such as "
        '`{"categories": ["shop"]}`.',
    )
    random_state: Any = declare_setting(
        None,
        "The seed of subsampling and training, as an int or a NumPy `RandomState`. None draws a "
        "seed from NumPy's global random state.",
    )
