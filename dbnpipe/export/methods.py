"""The graph of each exportable method of the estimators."""

import json
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from dbnpipe.errors import InputError
from dbnpipe.estimators import DBM, DBN, DBNClassifier, DBNRegressor, Whitener
from dbnpipe.estimators.encoder_base import AutoencoderBase, EncoderBase
from dbnpipe.estimators.feature_extractor import FrozenExtractor
from dbnpipe.estimators.stack_base import StackEstimator
from dbnpipe.estimators.supervised import SupervisedBase
from dbnpipe.export.columns import add_inputs, decode_columns
from dbnpipe.export.embedding_inputs import encode_embedding_inputs
from dbnpipe.export.graph import (
    STRING,
    Graph,
    Output,
    Tensor,
    concatenate,
    make_unsupported_error,
)
from dbnpipe.export.machines import compute_level_outputs, infer_hidden_means
from dbnpipe.export.networks import apply_network
from dbnpipe.export.preprocessing import (
    compute_reconstruction_errors,
    expand_tails,
    preprocess_keeping_nan,
    preprocess_rows,
    restore_nan,
    unscale_rows,
    whiten_rows,
)


def build_onnx_model(model: Any, method: str | None) -> onnx.ModelProto:
    """Convert `method` of a fitted estimator. None selects `predict`, or else `transform`."""
    model_name = type(model).__name__
    builders = {name: build for cls, name, build in BUILDERS if isinstance(model, cls)}
    if not builders:
        raise make_unsupported_error(f"the model {model_name}")
    method = next(iter(builders)) if method is None else method
    if method not in builders:
        raise InputError(
            f"the method {method!r} of {model_name} cannot be exported to ONNX; "
            f"choose from {', '.join(builders)}"
        )
    graph = Graph()
    if isinstance(model, Whitener):
        raw = add_inputs(graph, model.n_features_in_, None)
    else:
        raw = add_inputs(graph, model.preprocessor_.column_count, model.preprocessor_.schema)
    metadata = {"method": method}
    if isinstance(model, DBNClassifier):
        metadata["classes"] = json.dumps(_get_classes(model).tolist())
    return graph.build_model(model_name, builders[method](raw, model), metadata)


def _predict_classes(raw: Tensor, model: DBNClassifier) -> list[Output]:
    scores = _compute_network_outputs(raw, model)
    probabilities = scores.apply("Softmax", axis=1)
    if model.class_weight_ is not None:
        scores = probabilities.cast(np.float64) * model.class_weight_
    classes = _get_classes(model)
    labels = raw.graph.to_tensor(classes, classes.dtype).take(scores.argmax(), axis=0)
    return [Output("label", labels), Output("probabilities", probabilities, [len(classes)])]


def _get_classes(model: DBNClassifier) -> NDArray[Any]:
    """Return the classes as Booleans, int64, float64 or strings."""
    classes = np.array(model.classes_.tolist())
    return classes if classes.dtype.kind in "biuf" else classes.astype(str).astype(STRING)


def _predict_values(raw: Tensor, model: DBNRegressor) -> list[Output]:
    outputs = _compute_network_outputs(raw, model).cast(np.float64)
    values = outputs * model.target_scale_ + model.target_mean_
    if model.target_tails_:
        values = expand_tails(values, model.target_tails_, 1)
    return [Output("prediction", values.take(0))]


def _compute_network_outputs(raw: Tensor, model: SupervisedBase) -> Tensor:
    if model.embedding_encoder_:
        inputs = encode_embedding_inputs(raw, model.embedding_encoder_, model.preprocessor_)
    else:
        inputs = preprocess_rows(raw, model.preprocessor_)
        if model.extractor_:
            inputs = _extract_features(inputs, model.extractor_)
    first, *others = (apply_network(inputs, network) for network in model.networks_)
    return first.apply("Mean", *others) if others else first


def _extract_features(rows: Tensor, extractor: FrozenExtractor) -> Tensor:
    """Add `FrozenExtractor.transform`."""
    model = extractor.model
    if isinstance(model, EncoderBase):
        return apply_network(rows, model.encoder_)
    if isinstance(model, DBN):
        levels = model._get_levels()
        if levels[0].supports_nan:
            rows = restore_nan(rows, model.preprocessor_)
        return concatenate(compute_level_outputs(rows, levels, may_have_nan=False))
    if not isinstance(model, DBM):
        raise make_unsupported_error(f"the feature extractor {type(model).__name__}")
    indices = list(range(1, len(model.machine_.layers)))
    if extractor.layer_means:
        indices = [edge.upper for edge in model.machine_.edges if edge.lower == 1]
    if not indices:
        return rows
    visible = restore_nan(rows, model.preprocessor_)
    means = infer_hidden_means(visible, model.get_stack_level(), indices, may_have_nan=False)
    if not extractor.layer_means:
        return means
    return concatenate([rows, means - np.hstack([extractor.layer_means[i] for i in indices])])


def _transform_with_stack(raw: Tensor, model: StackEstimator[Any]) -> list[Output]:
    levels = model._get_levels()
    keeps_nan = levels[0].supports_nan and not model.preprocessor_.whitener
    rows = (preprocess_keeping_nan if keeps_nan else preprocess_rows)(raw, model.preprocessor_)
    features = compute_level_outputs(rows, levels, may_have_nan=keeps_nan)[-1]
    return [Output("features", features, [levels[-1].output_count])]


def _transform_with_encoder(raw: Tensor, model: EncoderBase[Any]) -> list[Output]:
    features = apply_network(preprocess_rows(raw, model.preprocessor_), model.encoder_)
    return [Output("features", features, [model.latent_size])]


def _transform_with_whitener(raw: Tensor, model: Whitener) -> list[Output]:
    return [Output("features", whiten_rows(raw, model), [model._n_features_out])]


def _reconstruct_scaled(raw: Tensor, model: AutoencoderBase[Any]) -> Tensor:
    return apply_network(preprocess_rows(raw, model.preprocessor_), model._get_full_network())


def _reconstruct_rows(raw: Tensor, model: AutoencoderBase[Any]) -> list[Output]:
    preprocessor = model.preprocessor_
    rows = unscale_rows(_reconstruct_scaled(raw, model), preprocessor)
    if preprocessor.schema:
        return list(decode_columns(rows, preprocessor.schema, "reconstructed_"))
    return [Output("reconstruction", rows, [preprocessor.column_count])]


def _score_rows(raw: Tensor, model: AutoencoderBase[Any]) -> list[Output]:
    reconstruction = _reconstruct_scaled(raw, model)
    errors = compute_reconstruction_errors(raw, reconstruction, model.preprocessor_)
    return [Output("score", errors.apply("Neg"))]


# An estimator's first entry is its default method.
BUILDERS: list[tuple[type, str, Callable[[Tensor, Any], list[Output]]]] = [
    (DBNClassifier, "predict", _predict_classes),
    (DBNRegressor, "predict", _predict_values),
    (StackEstimator, "transform", _transform_with_stack),
    (EncoderBase, "transform", _transform_with_encoder),
    (Whitener, "transform", _transform_with_whitener),
    (AutoencoderBase, "reconstruct", _reconstruct_rows),
    (AutoencoderBase, "score_samples", _score_rows),
]
