from importlib import import_module

import numpy as np
import pytest
from hypothesis import settings
from sklearn.datasets import load_digits

from dbnpipe.backend.cpu import AVAILABLE_ISAS
from dbnpipe.report.content import Section

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup():
    np.random.seed(0)  # a model without a `random_state` takes its seed from here


@pytest.fixture(scope="module", params=AVAILABLE_ISAS)
def core(request):
    """The compiled module of each instruction set that this CPU supports."""
    return import_module(f"dbnpipe.backend._{request.param}")


@pytest.fixture
def skip_figures(monkeypatch):
    """Skip the report's figures and baselines, which take most of a small run's time."""
    monkeypatch.setattr("dbnpipe.report.plot_utils.render_png", lambda *_: "")
    monkeypatch.setattr(Section, "add_chart", Section.add_figure)
    monkeypatch.setattr("dbnpipe.report.page.evaluate_baselines", lambda run: None)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def digits():
    """Training rows and labels, then test rows and labels. Pixels run from 0 to 16."""
    x, y = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(x))
    return x[order[:1300]], y[order[:1300]], x[order[1300:]], y[order[1300:]]


@pytest.fixture
def single_step_chunks(monkeypatch):
    """Let a fit stop after any step, and replay its steps from the fourth on."""
    monkeypatch.setattr("dbnpipe.training.steps.MAX_MULTIPLY_ADDS_PER_HOST_CHUNK", 0)
    monkeypatch.setattr("dbnpipe.backend.cpu_loop.MIN_RECORDED_ITERATIONS", 0)
