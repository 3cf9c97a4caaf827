"""The log-likelihood of RBMs on binarized test digits."""

from benchmarks.datasets import SEEDS, load_binarized_mnist, load_images
from benchmarks.harness import time_call
from benchmarks.recipes import create_dbn_from_recipe
from benchmarks.results import ResultTable
lazy from dbnpipe import RBM

LIKELIHOOD_VARIANTS = {  # the model of each row name
    "small": "784 x 20",
    "fresh": "rbm-images",
    "once": "rbm-images, binarized once",
}


def create_likelihood_model(variant, seed):
    """Return an unfitted model for one of `LIKELIHOOD_VARIANTS`, and its training rows."""
    if variant == "small":
        model = RBM(20, n_iter=20, batch_size=100, n_chains=None, random_state=seed)
        return model, load_binarized_mnist()
    overrides = ["pretrain.n_iter=240", f"seed={seed}"]
    if variant == "fresh":  # the recipe binarizes grayscale rows anew in each step
        return create_dbn_from_recipe("rbm-images", *overrides), load_images("mnist").rows
    overrides.append("pretrain.weight_decay=3e-4")
    return create_dbn_from_recipe("rbm-images", *overrides), load_binarized_mnist()


def estimate_likelihoods(variants, seeds):
    test_rows = load_binarized_mnist("test")
    for variant in variants:
        for seed in seeds:
            model, training_rows = create_likelihood_model(variant, seed)
            _, seconds = time_call(model.fit, training_rows)
            log_z = model.log_partition(test_rows, method="ais")
            forward_estimate = model.log_likelihood(test_rows, log_z=log_z).mean()
            reverse_estimate = forward_estimate + log_z.forward - log_z.reverse
            yield {
                "model": LIKELIHOOD_VARIANTS[variant],
                "seed": seed,
                "seconds": round(seconds),
                "AIS": f"{forward_estimate:.2f} ± {log_z.forward_error:.2f}",
                "reverse AIS": f"{reverse_estimate:.2f} ± {log_z.reverse_error:.2f}",
                "exact": model.log_likelihood(test_rows).mean() if variant == "small" else "",
            }


RESULT_TABLES = [ResultTable("likelihood", LIKELIHOOD_VARIANTS, estimate_likelihoods, SEEDS)]
