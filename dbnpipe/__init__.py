"""RBMs, deep belief networks and deep autoencoders on fast CPU kernels."""

# scikit-learn takes a second to import, which the kernels and a cached run should not pay.
lazy from dbnpipe.datasets.readers import read_fasta
lazy from dbnpipe.estimators import (
    DBM,
    DBN,
    RBM,
    RNNRBM,
    AnomalyDetector,
    Autoencoder,
    BoltzmannMachine,
    ContrastiveEncoder,
    ConvolutionalRBM,
    DBNClassifier,
    DBNRegressor,
    DeepAutoencoder,
    EnergyModel,
    EpochCallback,
    RatingsRBM,
    Segmenter,
    SequenceClassifier,
    SequenceTagger,
    ShapeBM,
    SpikingRBM,
    Whitener,
    load,
)
lazy from dbnpipe.raster_readers.sources import read_masks
lazy from dbnpipe.sequence_readers.sources import read_sequences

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
    "read_fasta",
    "read_masks",
    "read_sequences",
]
