"""Energy functions E(x), which define densities exp(-E(x)) / Z, and MCMC samplers for them."""

from dbnpipe.energies.base import Energy
from dbnpipe.energies.custom import Custom
from dbnpipe.energies.experts import Gaussian, Softplus, StudentT
from dbnpipe.energies.gradient_check import check_gradients
from dbnpipe.energies.neural import Neural
from dbnpipe.energies.product import Product
from dbnpipe.energies.sampling import Draws, sample

__all__ = [
    "Custom",
    "Draws",
    "Energy",
    "Gaussian",
    "Neural",
    "Product",
    "Softplus",
    "StudentT",
    "check_gradients",
    "sample",
]
