"""The scikit-learn estimators."""

from dbnpipe.estimators.anomaly_detector import AnomalyDetector
from dbnpipe.estimators.autoencoder import Autoencoder
from dbnpipe.estimators.callbacks import EpochCallback
from dbnpipe.estimators.classifier import DBNClassifier
from dbnpipe.estimators.contrastive import ContrastiveEncoder
from dbnpipe.estimators.convolutional import ConvolutionalRBM
from dbnpipe.estimators.dbm import DBM, BoltzmannMachine, ShapeBM
from dbnpipe.estimators.dbn import DBN
from dbnpipe.estimators.deep_autoencoder import DeepAutoencoder
from dbnpipe.estimators.energy import EnergyModel
from dbnpipe.estimators.loading import load
from dbnpipe.estimators.ratings import RatingsRBM
from dbnpipe.estimators.rbm import RBM
from dbnpipe.estimators.regressor import DBNRegressor
from dbnpipe.estimators.rnn_rbm import RNNRBM
from dbnpipe.estimators.segmenter import Segmenter
from dbnpipe.estimators.sequence_classifier import SequenceClassifier
from dbnpipe.estimators.sequence_tagger import SequenceTagger
from dbnpipe.estimators.spiking import SpikingRBM
from dbnpipe.preprocessing.whitener import Whitener

__all__ = [
    "DBM",
    "DBN",
    "RBM",
    "RNNRBM",
    "AnomalyDetector",
    "Autoencoder",
    "BoltzmannMachine",
    "ContrastiveEncoder",
    "ConvolutionalRBM",
    "DBNClassifier",
    "DBNRegressor",
    "DeepAutoencoder",
    "EnergyModel",
    "EpochCallback",
    "RatingsRBM",
    "Segmenter",
    "SequenceClassifier",
    "SequenceTagger",
    "ShapeBM",
    "SpikingRBM",
    "Whitener",
    "load",
]
