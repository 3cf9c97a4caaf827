"""Model families: everything that the pipeline knows about each recipe section, in one entry.

Importing this package imports no numerical code, so that a fully cached run starts quickly.
"""

from dbnpipe.families.autoencoder import AutoencoderFamily
from dbnpipe.families.boltzmann import DBMFamily, PretrainFamily
from dbnpipe.families.classifier import ClassifierFamily
from dbnpipe.families.contrastive import ContrastiveFamily
from dbnpipe.families.energy import EnergyFamily
from dbnpipe.families.family import ModelFamily, SectionContext
from dbnpipe.families.ratings import RatingsFamily
from dbnpipe.families.registry import FAMILIES, find_selection_metric, register_family
from dbnpipe.families.segmentation import SegmenterFamily
from dbnpipe.families.sequences import RNNRBMFamily, SequenceClassifierFamily, TaggerFamily
from dbnpipe.families.spiking import SpikingFamily

__all__ = ["FAMILIES", "ModelFamily", "SectionContext", "find_selection_metric", "register_family"]

register_family(PretrainFamily())
register_family(DBMFamily())
register_family(EnergyFamily())
register_family(ContrastiveFamily())
register_family(SpikingFamily())
register_family(AutoencoderFamily())
register_family(ClassifierFamily())
register_family(RatingsFamily())
register_family(TaggerFamily())
register_family(SequenceClassifierFamily())
register_family(RNNRBMFamily())
register_family(SegmenterFamily())
