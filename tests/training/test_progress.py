"""Progress output on standard error."""

import io
import os
import pty
import subprocess
import sys

from tests.support.centroid_objective import fit_centroid


def test_fit_is_silent_by_default(capsys):
    fit_centroid([1], n_iter=2)
    assert capsys.readouterr() == ("", "")


def test_progress_is_plain_text_without_terminal(capsys):
    fit_centroid([1], validation=[1], n_iter=2, verbose=1)
    assert capsys.readouterr() == ("", "centroid, epoch 2, validation loss 0.328\n")


def test_progress_is_bar_on_terminal():
    script = "import dbnpipe, numpy; dbnpipe.RBM(4, verbose=1).fit(numpy.eye(9))"
    controller, terminal = pty.openpty()
    environment = {"PATH": os.environ["PATH"], "TERM": "xterm", "PYTHONUTF8": "1"}
    subprocess.run([sys.executable, "-c", script], stderr=terminal, env=environment, check=True)
    with io.FileIO(controller) as output:
        assert "━" in output.read(2**16).decode()
    os.close(terminal)
