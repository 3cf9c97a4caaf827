"""Construction of the negative phase that the settings select."""

from dbnpipe.boltzmann.machine import Machine
from dbnpipe.boltzmann.negative_phase.base import NEGATIVE_PHASES, NegativePhase
from dbnpipe.boltzmann.negative_phase.chains import Persistent
from dbnpipe.settings import BoltzmannSettings


def create_persistent_chains(
    machine: Machine,
    settings: BoltzmannSettings,
    chain_count: int,
    previous: Persistent | None = None,
) -> Persistent:
    """Return the chains that an estimator stores: plain PCD chains if the method has none.

    `previous` is reused, with the current ``settings.k``, if it is of the required type.
    """
    phase_type = NEGATIVE_PHASES[settings.method]
    chains_type = phase_type if issubclass(phase_type, Persistent) else Persistent
    if previous is not None and type(previous) is chains_type:
        previous.k = settings.k
        return previous
    return chains_type.from_settings(machine, settings, chain_count)


def create_negative_phase(
    machine: Machine, settings: BoltzmannSettings, chains: Persistent
) -> NegativePhase:
    """Return `chains` if they implement ``settings.method``, and otherwise a new phase."""
    phase_type = NEGATIVE_PHASES[settings.method]
    if type(chains) is phase_type:
        return chains
    return phase_type.from_settings(machine, settings, 0)
