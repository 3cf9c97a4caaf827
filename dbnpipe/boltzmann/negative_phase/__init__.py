"""Negative phases: the estimators of the model's statistics that the `method` setting selects."""

from dbnpipe.boltzmann.negative_phase.base import (
    NEGATIVE_PHASES,
    NegativePhase,
    subtract_statistics,
)
from dbnpipe.boltzmann.negative_phase.chains import ContrastiveDivergence, FastPCD, Persistent
from dbnpipe.boltzmann.negative_phase.deterministic import ExactGradient, PseudoLikelihood
from dbnpipe.boltzmann.negative_phase.factory import create_negative_phase, create_persistent_chains
from dbnpipe.boltzmann.negative_phase.particle_filter import ParticleFilter
from dbnpipe.boltzmann.negative_phase.tempering import ParallelTempering
from dbnpipe.boltzmann.negative_phase.trajectory import TrajectoryTempering

__all__ = [
    "NEGATIVE_PHASES",
    "ContrastiveDivergence",
    "ExactGradient",
    "FastPCD",
    "NegativePhase",
    "ParallelTempering",
    "ParticleFilter",
    "Persistent",
    "PseudoLikelihood",
    "TrajectoryTempering",
    "create_negative_phase",
    "create_persistent_chains",
    "subtract_statistics",
]
