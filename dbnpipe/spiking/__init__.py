"""An RBM of leaky integrate-and-fire neurons, trained by spike-timing-dependent plasticity."""
