"""The recipe `proteins` on the Kunitz and WW families, against the same loop in PyTorch."""

from functools import partial

import numpy as np
lazy import scipy.io
lazy import torch

from benchmarks.datasets import SEEDS, get_mirror_path
from benchmarks.figures import save_figure
from benchmarks.harness import time_call
from benchmarks.recipes import create_dbn_from_recipe
from benchmarks.results import ResultTable
lazy from dbnpipe import read_fasta

SAMPLE_COUNT = 10_000
MIN_SEPARATION = 5  # sites; closer ones are in contact through the backbone


def encode_one_hot(table, alphabet):
    """Return an array of shape (row_count, site_count, state_count)."""
    sites = [table[name].to_pylist() for name in table.column_names if name != "id"]
    return (np.transpose(sites)[..., None] == np.array(list(alphabet))).astype(np.float32)


def compute_row_weights(one_hot, min_identity):
    rows = torch.from_numpy(one_hot).flatten(1)
    threshold = min_identity * one_hot.shape[1]
    return 1 / torch.cat([(block @ rows.T >= threshold).sum(1) for block in rows.split(1000)])


def correlate_pairs(real, weights, samples):
    """Return the Pearson correlation of the two-site covariances."""
    sites = np.arange(real.shape[1]).repeat(real.shape[2])
    is_pair = sites[:, None] < sites
    expected = np.cov(real.reshape(len(real), -1).T, aweights=weights)[is_pair]
    return np.corrcoef(expected, np.cov(samples.reshape(len(samples), -1).T)[is_pair])[0, 1]


def select_top_pairs(scores):
    """Return the indices of as many pairs as there are sites."""
    pairs = np.array(np.triu_indices(len(scores), MIN_SEPARATION))
    return tuple(pairs[:, np.argsort(-scores[*pairs])[: len(scores)]])


def train_in_pytorch(one_hot, model):
    """Run centered PCD with the settings of `model`, and return the weights."""
    row_count, site_count, state_count = one_hot.shape
    rows = torch.from_numpy(one_hot).flatten(1)
    row_weights = compute_row_weights(one_hot, model.reweighting)
    offsets = row_weights @ rows / row_weights.sum()
    visible_bias = (offsets + 1e-4).log()
    weights = 0.01 * torch.randn(rows.shape[1], model.layers[0])
    hidden_bias = torch.zeros(model.layers[0])
    hidden = torch.zeros(model.n_chains, model.layers[0])
    step_count = model.chosen_["n_iter"] * row_count // model.batch_size
    batches = torch.multinomial(row_weights, step_count * model.batch_size, replacement=True)
    for step, indices in enumerate(batches.view(step_count, -1)):
        for _ in range(model.k):
            logits = torch.addmm(visible_bias, hidden, weights.T).view(-1, state_count)
            states = torch.multinomial(logits.softmax(1), 1)
            visible = torch.zeros_like(logits).scatter_(1, states, 1).view(len(hidden), -1)
            model_means = torch.addmm(hidden_bias, visible, weights).sigmoid()
            hidden = torch.bernoulli(model_means)
        batch = rows[indices]
        data_means = torch.addmm(hidden_bias, batch, weights).sigmoid()
        hidden_offsets = data_means.mean(0)
        gradient = (batch - offsets).T @ (data_means - hidden_offsets) / len(batch)
        gradient.addmm_((visible - offsets).T, model_means - hidden_offsets, alpha=-1 / len(hidden))
        rate = model.learning_rate * (1 - step / step_count)
        weights.add_(gradient, alpha=rate)
        visible_bias += rate * (batch.mean(0) - visible.mean(0) - gradient @ hidden_offsets)
        hidden_bias += rate * (hidden_offsets - model_means.mean(0) - offsets @ gradient)
    return weights.view(site_count, state_count, -1)


def draw_contacts(contacts, pairs, axis):
    axis.imshow(contacts, cmap="Greys", vmax=4)
    colors = np.where(contacts[pairs], "tab:blue", "tab:red")
    for x, y in pairs, pairs[::-1]:
        axis.scatter(x, y, 9, colors)
    axis.set(xlabel="site", ylabel="site")


def measure_families(families):
    """Writes contacts.png. The recipe's settings were chosen on the Kunitz family."""
    contacts = scipy.io.loadmat(get_mirror_path("proteins", "contact_map14_extended.mat"))["cm"] > 0
    for family in families:
        table = read_fasta(get_mirror_path("proteins", f"{family}_domain_MSA.fasta"))
        model = create_dbn_from_recipe("proteins")
        alphabet = model.preprocess["alphabet"]
        one_hot = encode_one_hot(table, alphabet)
        weights = compute_row_weights(one_hot, model.reweighting).numpy()
        results = []
        for seed in SEEDS:
            _, seconds = time_call(model.set_params(random_state=seed).fit, table)
            samples = encode_one_hot(model.sample(SAMPLE_COUNT), alphabet)
            precision = np.nan
            if family == "Kunitz":
                pairs = select_top_pairs(model.compute_contact_scores())
                precision = contacts[pairs].mean()
                save_figure("contacts.png", partial(draw_contacts, contacts, pairs), (4.2, 4))
            results.append([correlate_pairs(one_hot, weights, samples), precision, seconds])
        correlation, precision, seconds = np.mean(results, axis=0)
        yield {
            "Family": family,
            "Two-site correlation": f"{correlation:.3f}",
            "Contact precision": f"{precision:.2f}" if family == "Kunitz" else "",
            "Seconds": f"{seconds:.1f}",
            "PyTorch, seconds": f"{time_call(train_in_pytorch, one_hot, model)[1]:.1f}",
        }


RESULT_TABLES = [ResultTable("proteins", ["Kunitz", "WW"], measure_families)]
