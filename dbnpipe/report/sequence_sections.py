"""The parts of the report for recurrent models."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy from matplotlib.axes import Axes

from dbnpipe.estimators import RNNRBM, SequenceTagger
from dbnpipe.evaluation.run_result import RunResult
from dbnpipe.report.content import TABLE_ROW_COUNT, Headline, ReportContent, Section
from dbnpipe.report.plot_utils import style_axis
from dbnpipe.sequence_readers.piano_rolls import KEY_COUNT, LOWEST_PITCH

MAX_CHUNK_TYPES = 30
MAX_SHOWN_TOKENS = 60
SAMPLE_COUNT = 2
FRAME_COUNT = 200
PRIMER_FRAME_COUNT = 24
ROLL_FIGURE = (10, 2.2)  # in inches


def describe_tagger(run: RunResult, model: SequenceTagger) -> ReportContent:
    """Return the scores of each type of chunk, and the test sequences with the most errors."""
    content = ReportContent(
        [
            Headline("test_f1", "F1 score of the test chunks", "{:.2%}"),
            Headline("test_precision", "precision", "{:.2%}"),
            Headline("test_recall", "recall", "{:.2%}"),
        ]
    )
    if "test" not in run.splits:
        return content
    sequences = run.splits["test"].rows[:]
    counts, scheme = model.compare_chunks(sequences)
    true_counts, predicted_counts, found_counts = (
        np.bincount(types, minlength=len(scheme.type_names))
        for types in (counts.true.types, counts.predicted.types, counts.true.types[counts.is_found])
    )
    note = "The most frequent types of chunks in the test sequences."
    section = Section("Chunks", note, header=["true", "predicted", "correct", "F1"])
    for index in np.argsort(-true_counts, stable=True)[:MAX_CHUNK_TYPES]:
        if true_counts[index]:
            cells = [int(row[index]) for row in (true_counts, predicted_counts, found_counts)]
            f1 = 2 * cells[2] / (cells[0] + cells[1])
            section.table[str(scheme.type_names[index])] = [*cells, f"{f1:.1%}"]
    content.sections.append(section)

    if sequences.tokens:
        error_counts = counts.count_errors_by_sequence(len(sequences))
        order = np.argsort(-error_counts, stable=True)[:TABLE_ROW_COUNT]
        worst = sequences[order[error_counts[order] > 0]]
        true_tags = worst.split_by_sequence(worst.tags.decode(worst.list_steps()))
        content.tables["Worst mistakes, as token [true → predicted]"] = {
            str(number): _mark_wrong_tags(*lists)
            for number, lists in enumerate(
                zip(worst, true_tags, model.predict(worst), strict=True), 1
            )
        }
    return content


def describe_classifier(run: RunResult) -> ReportContent:
    """Return the baseline's error, and the test texts with the most confident errors."""
    description = "test rows misclassified by a linear model of bigrams"
    content = ReportContent([Headline("test_bigram_error", description, "{:.2%}")])
    predictions = run.predict_split("test")
    if not predictions or not (texts := run.splits["test"].labeled_rows[:]).tokens:
        return content
    assert predictions.probabilities is not None and predictions.classes is not None
    confidences = predictions.probabilities.max(axis=1)
    errors = np.flatnonzero(predictions.predicted != predictions.targets)
    table = content.tables["Worst mistakes, as true → predicted"] = {}
    worst = errors[np.argsort(-confidences[errors], stable=True)[:TABLE_ROW_COUNT]]
    for number, index in enumerate(worst, 1):
        true, predicted = predictions.classes[
            [predictions.targets[index], predictions.predicted[index]]
        ]
        table[f"{number}. {true} → {predicted}"] = _join_tokens(texts[index])
    return content


def describe_music(run: RunResult, model: RNNRBM) -> ReportContent:
    """Return the likelihoods, and piano rolls of samples and of a continued test piece."""
    headlines = [
        Headline("log_likelihood", "test log-likelihood per frame, by AIS", "{:.2f}"),
        Headline("reverse_log_likelihood", "the same by reverse AIS", "{:.2f}"),
        Headline("independent_log_likelihood", "the same for independent notes", "{:.2f}"),
    ]
    section = Section("Samples", "Piano rolls: a dark cell is a note that sounds in a frame.")
    for number, roll in enumerate(model.sample(SAMPLE_COUNT, n_frames=FRAME_COUNT), 1):
        section.add_figure(partial(draw_piano_roll, roll), ROLL_FIGURE, f"Sample {number}")
    if "test" in run.splits:
        primer = run.splits["test"].rows[:][0][:PRIMER_FRAME_COUNT]
        [continuation] = model.sample(n_frames=FRAME_COUNT - len(primer), start=[primer])
        caption = f"The first {len(primer)} frames of a test piece, continued"
        draw = partial(draw_piano_roll, np.vstack([primer, continuation]))
        section.add_figure(draw, ROLL_FIGURE, caption)
    return ReportContent(headlines, sections=[section])


def draw_piano_roll(roll: NDArray[Any], axis: Axes) -> None:
    """Draw the range of keys that sound in `roll`, of shape (frame_count, key_count)."""
    is_piano = roll.shape[1] == KEY_COUNT
    bottom = (LOWEST_PITCH if is_piano else 1) - 0.5
    extent = (0, len(roll), bottom, bottom + roll.shape[1])
    axis.imshow(
        roll.T,
        "gray_r",
        aspect="auto",
        interpolation="nearest",
        origin="lower",
        extent=extent,
        vmin=0,
        vmax=1,
    )
    if len(keys := np.flatnonzero(roll.any(axis=0))):
        axis.set_ylim(bottom + keys[0] - 1, bottom + keys[-1] + 2)
    style_axis(axis, xlabel="frame", ylabel="MIDI pitch" if is_piano else "column")


def _mark_wrong_tags(tokens: list[str], true_tags: list[Any], predicted_tags: list[Any]) -> str:
    return _join_tokens(
        [
            token
            if true is None or str(true) == str(predicted)
            else f"{token} [{true} → {predicted}]"
            for token, true, predicted in zip(tokens, true_tags, predicted_tags, strict=True)
        ]
    )


def _join_tokens(tokens: list[str]) -> str:
    return " ".join(tokens[:MAX_SHOWN_TOKENS]) + (" …" if len(tokens) > MAX_SHOWN_TOKENS else "")
