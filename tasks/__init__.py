"""The pipeline as Luigi tasks: `luigi --module dbnpipe.tasks Report --dataset digits ...`"""

from dbnpipe.plugins import import_installed_plugins

from .configuration import check_task_options
from .data import Download, Preprocess
from .evaluation import Evaluate, Report
from .luigi_setup import configure_luigi, exit_on_input_error, is_dbnpipe_program
from .retrain import Retrain
from .sweep import Sweep
from .training import (
    FinetuneAutoencoder,
    FinetuneClassifier,
    PretrainLayer,
    TrainContrastive,
    TrainDBM,
    TrainEnergy,
    TrainRatings,
    TrainRNNRBM,
    TrainSegmenter,
    TrainSequenceClassifier,
    TrainSpiking,
    TrainTagger,
    Unroll,
)

__all__ = [
    "Download",
    "Evaluate",
    "FinetuneAutoencoder",
    "FinetuneClassifier",
    "Preprocess",
    "PretrainLayer",
    "Report",
    "Retrain",
    "Sweep",
    "TrainContrastive",
    "TrainDBM",
    "TrainEnergy",
    "TrainRNNRBM",
    "TrainRatings",
    "TrainSegmenter",
    "TrainSequenceClassifier",
    "TrainSpiking",
    "TrainTagger",
    "Unroll",
    "configure_luigi",
]

# This import is the only hook in `luigi --module dbnpipe.tasks` and in a spawned worker process.
# An import from any other program leaves Luigi unchanged.
if is_dbnpipe_program():
    with exit_on_input_error():
        check_task_options()
        configure_luigi()
        import_installed_plugins()
