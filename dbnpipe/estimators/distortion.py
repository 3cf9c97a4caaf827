"""The `distortion` setting of the fine-tuned networks."""

from dbnpipe.networks.backpropagation import Backpropagation
from dbnpipe.networks.elastic_distortion import DistortedObjective, ElasticDistortion
from dbnpipe.preprocessing.preprocessor import Preprocessor

type FinetuningObjective = Backpropagation | DistortedObjective


def add_distortion(
    objective: Backpropagation,
    displacement_std: float,
    preprocessor: Preprocessor,
    *,
    is_autoencoder: bool,
) -> FinetuningObjective:
    """Wrap `objective` to train on elastically distorted images, unless `displacement_std` is 0.

    If `is_autoencoder`, the distorted images are also the targets.
    """
    if not displacement_std:
        return objective
    image_shape = preprocessor.require_uniform_pixels("distortion")
    distortion = ElasticDistortion(image_shape, displacement_std, backend=objective.backend)
    return DistortedObjective(objective, distortion, is_autoencoder=is_autoencoder)
