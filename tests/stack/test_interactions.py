"""Alignments: FASTA, reweighting, labeled weights, couplings and mutants."""

import gzip
import itertools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from dbnpipe import RBM, read_fasta
from dbnpipe.errors import InputError
from dbnpipe.preprocessing.preprocessor import Preprocessor
from dbnpipe.preprocessing.reweighting import count_similar_rows
from dbnpipe.settings import PreprocessSettings
from tests.support.cli import enter_working_directory, invoke_cli, run_inference, run_recipe


def read_sequences(path):
    rows = read_fasta(path).drop_columns("id").to_pylist()
    return ["".join(state or "?" for state in row.values()) for row in rows]


def write_family(path, rng):
    """Write six sites, of which the second and the fifth are equal."""
    letters = rng.choice(list("ACDN-"), (500, 6))
    letters[:, 4] = letters[:, 1]
    path.write_text("".join(f">p{i}\n{''.join(row)}\n" for i, row in enumerate(letters)))


@pytest.mark.parametrize(
    "text",
    [
        ">a\nAC-N\n>b\nXCDN\n",
        "\ufeff; comment\r\n>a first\r\nAC\r\n- N\r\n\r\n>b\r\nXCDN",
        ">a\nac.n\n>b\nxcdn\n",
        ">a\nAC..-N\n>b\nXCkkDN\n",
        ">a\nAC-N\n>b\nXCkkDN\n",
        ">a\nAc-N\n>b\nXCDN\n",
    ],
)
def test_spellings_of_one_alignment_are_equal(tmp_path, text):
    (tmp_path / "a.fa.gz").write_bytes(gzip.compress(text.encode()))
    assert read_sequences(tmp_path / "a.fa.gz") == ["AC-N", "?CDN"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("; comment\n", "has no sequences"),
        ("ACD\n", "line 1: a FASTA record must start"),
        (">a\nAC\n>b\nA1\n", "line 4: '1' is not a residue"),
        (">a\nAC\n>b\nACD\n>c\nAD\n", "'b' has 3 sites, and most have 2"),
    ],
)
def test_invalid_alignment_names_cause(tmp_path, text, message):
    (tmp_path / "a.fasta").write_text(text)
    with pytest.raises(InputError, match=message):
        read_fasta(tmp_path / "a.fasta")


def test_similar_rows_match_pairwise_comparison(rng):
    rows = rng.choice([0, 1, 2, np.nan], (250, 5), p=[0.6, 0.2, 0.15, 0.05])
    data = Preprocessor.fit(rows, PreprocessSettings()).transform_all(rows)
    expected = ((rows[:, None] == rows).mean(axis=2) >= 0.8).sum(axis=1).clip(min=1)
    assert_array_equal(count_similar_rows(data, 0.8), expected)


def test_reweighting_discounts_copies(rng):
    rows = np.vstack([rng.random((100, 30)) < 0.5, np.ones((400, 30))])
    samples = RBM(4, reweighting=0.9, n_iter=10, random_state=0).fit(rows).sample(500, n_sweeps=10)
    assert samples.mean() == pytest.approx(0.5, abs=0.05)


def test_mutant_scores_are_differences_of_free_energies(tmp_path, rng):
    write_family(tmp_path / "a.fasta", rng)
    frame = read_fasta(tmp_path / "a.fasta").to_pandas().astype(str)
    model = RBM(5, hidden="drelu", n_iter=1, gain=1, random_state=0).fit(frame)
    units = model.get_weight_table().to_pandas()
    assert_array_equal(units.hidden2, model.components_[1])
    mutants = pd.concat([frame[:1].assign(**{row.column: row.state}) for row in units.itertuples()])
    expected = model.free_energy(frame[:1]) - model.free_energy(mutants)
    assert_allclose(model.score_mutants(frame[:2])[0], expected, atol=1e-4)


def test_couplings_of_gaussian_hidden_units_equal_enumerated_log_odds(rng):
    rows = np.array(list(itertools.product([1, 2, 3], repeat=3)))
    model = RBM(3, visible="categorical", hidden="gaussian", n_iter=0, gain=1).fit(rows)
    log_weights = -model.free_energy(rows).reshape(3, 3, 3).mean(axis=2)
    log_weights -= log_weights.mean(axis=0)
    expected = log_weights - log_weights.mean(axis=1, keepdims=True)
    assert_allclose(model.compute_effective_couplings()[:3, 4:7], expected, atol=1e-4)


@pytest.mark.usefixtures("skip_figures")
def test_recipe_and_commands_find_coupled_sites(tmp_path, monkeypatch, rng):
    enter_working_directory(tmp_path, monkeypatch)
    monkeypatch.setattr("dbnpipe.stack.log_partition.ONE_HOT_TEMPERATURE_COUNT", 100)
    write_family(Path("family.fasta"), rng)
    overrides = ["layers=[16]", "n_iter=120", "learning_rate=0.5"]
    options = [f"--set=pretrain.{override}" for override in overrides]
    run = run_recipe("family.fasta", *options, recipe="proteins")
    model = run["model"]
    assert run["metrics"]["log_likelihood"] > run["metrics"]["independent_log_likelihood"] + 0.3
    assert "detection AUC" in Path(run["report"]).read_text()
    assert invoke_cli("couplings", model).stdout.splitlines()[1].startswith('"site2","site5",')
    assert len(invoke_cli("weights", model).stdout.splitlines()) == 1 + 6 * 22

    invoke_cli("sample", model, "--given", "site2=-", "--temperature", 0.5, "-o", "new.fasta")
    assert np.mean([item[1] + item[4] == "--" for item in read_sequences("new.fasta")]) > 0.9
    Path("one.fasta").write_text(">wild\nACDNCA\n")
    mutants = run_inference("mutants", model, "one.fasta").set_index(["column", "state"]).score
    assert mutants["site2", "C"] == pytest.approx(0, abs=1e-4)
    assert mutants["site2", "D"] < mutants["site1", "D"] - 1
    assert len(invoke_cli("sample", model, "--start", "one.fasta").stdout.splitlines()) == 2
    Path("partial.fasta").write_text(">wild type\nA-DNXA\n")
    invoke_cli("complete", model, "partial.fasta", "-o", "full.fasta")
    assert Path("full.fasta").read_text() == ">wild type\nA-DN-A\n"
