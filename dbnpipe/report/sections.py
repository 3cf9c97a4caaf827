"""The sections that any model gets, depending on the protocols that it implements."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from dbnpipe.base import EncodedRows
from dbnpipe.evaluation.run_result import RunResult, Split
from dbnpipe.inference.generate import PRETRAINING_WARNING
from dbnpipe.inference.inputs import is_feature_stack
from dbnpipe.protocols import Encoder, Generator, Imputer, is_imputer
from dbnpipe.report import plots
from dbnpipe.report.charts import get_bar_chart_size
from dbnpipe.report.content import SQUARE_FIGURE, TABLE_ROW_COUNT, Section
from dbnpipe.report.plots.encoding_plots import create_latent_chart, create_spectrum_chart
from dbnpipe.report.plots.sample_plots import (
    create_imputation_chart,
    create_samples_chart,
    generate_rows,
)
from dbnpipe.report.plots.training_plots import create_learning_curve_chart, create_weights_chart
from dbnpipe.report.summary_tables import list_trained_models, tabulate_rows

SMALL_FIGURE = (3.6, 2.4)  # width and height, in inches


def create_model_sections(run: RunResult) -> Iterator[Section]:
    """Yield the sections on latent vectors, samples, training progress and weights."""
    test = run.splits.get("test")
    encoders = [model for model in run.models.values() if isinstance(model, Encoder)]
    if test and encoders:
        yield _create_latent_section(encoders[-1], test)
    generator = run.generator
    if generator and generator.can_generate and not _is_table_pretraining(run, generator):
        yield _create_samples_section(run, generator)
        if test and is_imputer(generator):
            yield _create_imputation_section(generator, test)

    curves = Section("Learning curves", "The training objective's main metric after each epoch.")
    for name, model in list_trained_models(run).items():
        if model.history_:
            curves.add_chart(partial(create_learning_curve_chart, model), SMALL_FIGURE, name)
        else:
            curves.note += f" No training epochs: {name}."
    yield curves
    if filters := _create_filters_section(run):
        yield filters

    if not run.final_model.preprocessor_.column_encoder:
        return
    spectrum = Section("PCA spectrum", "Explained variance, for a sample of scaled training rows.")
    train_rows = EncodedRows(run.splits["train"].rows)
    spectrum.add_chart(partial(create_spectrum_chart, run.final_model, train_rows), (5, 2.8))
    yield spectrum


def _is_table_pretraining(run: RunResult, model: Generator) -> bool:
    """Return whether `model` only pretrained a table's model, so that its samples are poor."""
    return (
        model is not run.final_model
        and is_feature_stack(model)
        and model.preprocessor_.suits_embeddings
    )


def _create_latent_section(encoder: Any, test: Split) -> Section:
    note = f"The {type(encoder).__name__}'s outputs for test rows, on two principal components."
    section = Section("Latent space", note)
    rows = test.labeled_rows if len(test.labels) else test.rows
    labels = test.labels if len(test.labels) else None
    section.add_chart(partial(create_latent_chart, encoder, EncodedRows(rows), labels), (5.2, 4))
    return section


def _create_samples_section(run: RunResult, model: Generator) -> Section:
    section = Section("Samples", "Each sample is the final state of a Markov chain of its own.")
    if model.is_for_pretraining and model is not run.final_model:
        section.note += f" {PRETRAINING_WARNING}"
    preprocessor = model.preprocessor_
    if preprocessor.image_shape:
        section.add_figure(partial(plots.samples, model), (10, 2))
        return section
    test = run.splits.get("test")
    if test and test.rows.shape[0] > 1 and preprocessor.scaled_width > 1:
        create_chart = partial(create_samples_chart, model, EncodedRows(test.rows))
        if not section.add_chart(create_chart, SQUARE_FIGURE, "Samples and test rows"):
            return section
    section.table = tabulate_rows(preprocessor, generate_rows(model, TABLE_ROW_COUNT))
    return section


def _create_imputation_section(model: Imputer, test: Split) -> Section:
    preprocessor = model.preprocessor_
    masked_part = "The lower half" if preprocessor.image_shape else "A fifth of the cells"
    # A DBN imputes with its first layer alone.
    imputer_name = next(iter(model.get_submodels()), f"the {type(model).__name__}")
    note = f"{masked_part} of some test rows, masked and imputed by {imputer_name}."
    section = Section("Completions", note)
    rows = EncodedRows(test.rows)
    if preprocessor.image_shape:
        section.add_figure(partial(plots.completions, model, X=rows), (10, 2.6))
    else:
        size = get_bar_chart_size(preprocessor)
        section.add_chart(partial(create_imputation_chart, model, rows), size)
    return section


def _create_filters_section(run: RunResult) -> Section | None:
    weights_by_name = {name: model.get_input_weights() for name, model in run.models.items()}
    names = [name for name, weights in weights_by_name.items() if weights]
    if not names:
        return None
    preprocessor = run.final_model.preprocessor_
    last_weights = weights_by_name[names[-1]]
    if preprocessor.image_shape or (last_weights and last_weights.filter_shape):
        section = Section("Filters", "The weights of the first hidden units. Gray is zero.")
        for name in names:
            section.add_figure(partial(plots.filters, run.models[name]), (3.6, 3.6), name)
        return section
    section = Section("Filters", "The first layer's weights, by input column.")
    create_chart = partial(create_weights_chart, run.models[names[-1]])
    section.add_chart(create_chart, get_bar_chart_size(preprocessor), names[-1])
    return section
