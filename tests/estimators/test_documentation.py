"""What `help` shows for each estimator."""

import doctest
import inspect
import pydoc

import pytest

import dbnpipe

EXPORTS = [getattr(dbnpipe, name) for name in dbnpipe.__all__]
ESTIMATOR_TYPES = [item for item in EXPORTS if hasattr(item, "settings_type")]
for_each_estimator = pytest.mark.parametrize("estimator_type", ESTIMATOR_TYPES)


@for_each_estimator
def test_help_describes_every_parameter(estimator_type):
    lines = estimator_type.__doc__.splitlines()
    for name, default in estimator_type().get_params().items():
        (index,) = [index for index, line in enumerate(lines) if line.startswith(f"{name} : ")]
        assert lines[index].endswith(f"default={default!r}")
        assert lines[index + 1].strip()[0].isupper()
        assert lines[index] in pydoc.render_doc(estimator_type)


@for_each_estimator
def test_docstring_example_runs(estimator_type):
    example = doctest.DocTestParser().get_doctest(estimator_type.__doc__, {}, "example", None, 0)
    results = doctest.DocTestRunner().run(example)
    assert results.attempted > 0
    assert results.failed == 0


@for_each_estimator
def test_public_methods_have_docstrings(estimator_type):
    methods = inspect.getmembers(estimator_type, inspect.isfunction)
    assert not [name for name, method in methods if name[0] != "_" and not inspect.getdoc(method)]


def test_rbm_inherits_from_at_most_five_project_classes():
    bases = [base for base in dbnpipe.RBM.__mro__[1:] if base.__module__.startswith("dbnpipe")]
    assert len(bases) <= 5
