"""The base class of all estimators: validated settings, validated input, and saving."""

import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Concatenate, NamedTuple, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from dbnpipe.serialization.model_files import write_model
from dbnpipe.settings import SettingsDict, validate_settings
from dbnpipe.settings.documentation import insert_parameters_section
from dbnpipe.utils.blockwise import MappedRows, Rows

# An array-like, a SciPy sparse matrix, a data frame of any library, or a list of dicts.
type MatrixLike = Any
# One label per row, as an array-like or a series.
type LabelsLike = Any


class EncodedRows(NamedTuple):
    """Marks rows that are already numeric in the model's schema, and need no validation."""

    rows: Rows


def create_constructor[**P](
    settings_type: Callable[P, object],
) -> Callable[Concatenate[Any, P], None]:
    """Create an estimator's `__init__`, which stores each setting as an attribute, unvalidated.

    Parameters
    ----------
    settings_type : type
        The dataclass that declares the settings. The constructor has the same signature.
    """
    store_settings = vars(settings_type)["__init__"]

    def __init__(self: object, /, *args: P.args, **kwargs: P.kwargs) -> None:
        store_settings(self, *args, **kwargs)

    # The annotations are validation constraints, which would make `help` unreadable.
    parameters = inspect.signature(store_settings).parameters.values()
    signature = inspect.Signature([item.replace(annotation=item.empty) for item in parameters])
    vars(__init__)["__signature__"] = signature
    return __init__


class Estimator[Settings](BaseEstimator):
    """A scikit-learn estimator whose parameters are declared by a settings dataclass.

    A concrete subclass sets `settings_type` and ``__init__ = create_constructor(settings_type)``.
    The Parameters section of its docstring is then generated from the declarations.
    """

    settings_type: type[Settings]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "settings_type" in vars(cls) and cls.__doc__:
            cls.__doc__ = insert_parameters_section(cls.__doc__, vars(cls)["settings_type"])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Save the fitted model, including its preprocessing. `dbnpipe.load` reads it back.

        Parameters
        ----------
        path : path-like
            The model directory. It is created if necessary, and a model in it is replaced
            atomically.
        """
        check_is_fitted(self)
        write_model(self, path)

    def export_onnx(self, path: str | os.PathLike[str], *, method: str | None = None) -> None:
        """Write the fitted model, including its preprocessing, as an ONNX graph.

        This requires the extra ``dbnpipe[onnx]``.

        Parameters
        ----------
        path : path-like
            The .onnx file. An existing one is replaced atomically.
        method : {"predict", "transform", "reconstruct", "score_samples"}, optional
            The method that the graph computes. The default is `predict` for a classifier or a
            regressor, and otherwise `transform`. The last two are for autoencoders.

        Raises
        ------
        ValueError
            If the model, one of its parts or `method` cannot be exported.
        """
        # The exporter imports the estimators. With a module-level import, mypy misorders the cycle.
        from dbnpipe.export.onnx_files import export_model

        check_is_fitted(self)
        export_model(self, path, method)

    def get_settings(self) -> Settings:
        """Return a validated copy of the parameters, as an instance of `settings_type`."""
        return validate_settings(self.settings_type, self)

    def export_settings(self) -> SettingsDict:
        """Return the parameters as the JSON-compatible values that `save` stores."""
        return vars(self.get_settings())

    @classmethod
    def from_saved(cls, settings: Mapping[str, Any], attributes: Mapping[str, Any]) -> Self:
        """Create a fitted estimator from its stored parameters and fitted attributes."""
        estimator = cls(**settings)
        # Validation restores what JSON loses: tuples, and the integer keys of dicts.
        estimator.__dict__.update(vars(estimator.get_settings()), **attributes)
        return estimator

    def check_input(self, X: MatrixLike, *, reset: bool = False) -> Rows:
        """Validate `X` and convert it to numeric rows. Values are checked later, block by block.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
        reset : bool
            If True, record the number and names of the columns. If False, the estimator must be
            fitted, and the columns must match the recorded ones.

        Returns
        -------
        rows : ndarray or CSR matrix of shape (n_samples, n_features)
        """
        if isinstance(X, EncodedRows):
            return X.rows
        if isinstance(X, MappedRows):
            if reset:
                self.n_features_in_ = X.width
            return X
        if not reset:
            if self._is_valid_array(X):  # scikit-learn's checks cost more than a small prediction
                return X
            check_is_fitted(self)
        return validate_data(self, X, reset=reset, accept_sparse="csr", ensure_all_finite=False)

    def _is_valid_array(self, X: MatrixLike) -> bool:
        attributes = self.__dict__
        return (
            type(X) is np.ndarray
            and X.dtype.kind in "biuf"
            and X.size > 0
            and X.shape[1:] == (attributes.get("n_features_in_"),)
            and "feature_names_in_" not in attributes
        )

    @contextmanager
    def _rollback_on_error(self) -> Iterator[None]:
        """Restore all attributes if the block raises, so that a failed fit changes nothing."""
        previous_attributes = dict(vars(self))
        try:
            yield
        except BaseException:
            self.__dict__ = previous_attributes
            raise

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


class Transformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin):
    """Mixin for estimators that define a float32 `transform` and `_n_features_out`."""

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags
