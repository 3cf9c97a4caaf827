"""A unit kind, a negative phase and a stage are one class each."""

import subprocess
import sys

EXTENSION_SCRIPT = """
import luigi
import numpy as np

import dbnpipe
from dbnpipe.backend import Epilogue
from dbnpipe.boltzmann.negative_phase import Persistent
from dbnpipe.boltzmann.units import Units
from dbnpipe.tasks import Evaluate
from dbnpipe.tasks.stage import Stage


class Noiseless(Units, kind="noiseless"):
    activation = "tanh"
    response = Epilogue("tanh")


class Restarting(Persistent, method="restarting"):
    def draw(self, machine, data, conditionings, rng):
        self.state[1].value[0] = data[1].value[0]
        print("restarted")
        return super().draw(machine, data, conditionings, rng)


class Export(Stage):
    products = ("weights.csv",)

    def requires(self):
        return {"evaluation": self.clone(Evaluate)}

    def build(self, directory):
        (rbm,) = dbnpipe.load(self.upstream["evaluation"].product("model")).rbms_
        assert isinstance(rbm.machine_.layers[1], Noiseless)
        assert isinstance(rbm.chains_, Restarting)
        np.savetxt(directory / "weights.csv", rbm.components_)


overrides = ["layers=[5]", "n_iter=1", "hidden=noiseless", "method=restarting"]
task = Export(recipe="rbm", dataset="digits", set=[f"pretrain.{item}" for item in overrides])
assert luigi.build([task], local_scheduler=True)
print(np.loadtxt(task.product()).shape)
"""


def test_extension_classes_train_from_recipe_and_survive_saving(tmp_path):
    process = subprocess.run(
        [sys.executable, "-c", EXTENSION_SCRIPT], capture_output=True, text=True, cwd=tmp_path
    )
    assert process.stdout.endswith("(5, 64)\n"), process.stderr
    assert "restarted" in process.stdout
