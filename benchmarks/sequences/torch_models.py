"""The tutorial's three recurrent models in PyTorch, on its fused LSTM and RNN."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional

KEY_COUNT = 88


class SlotFiller(nn.Module):
    """PyTorch has no sigmoid RNN, so this uses its faster built-in one with tanh."""

    def __init__(self, settings, row_count, class_count):
        super().__init__()
        self.embedding = nn.Embedding(row_count, settings.embedding_size, sparse=True)
        self.rnn = nn.RNN(settings.window * settings.embedding_size, settings.layers[0])
        self.readout = nn.Linear(settings.layers[0], class_count)

    def forward(self, inputs, mask):
        return self.readout(self.rnn(self.embedding(inputs).flatten(2))[0])

    def compute_loss(self, inputs, targets, mask):
        logits = self(inputs, mask).flatten(0, 1)
        losses = functional.cross_entropy(logits, targets.ravel(), reduction="none")
        return losses @ mask.ravel() / mask.sum()


class SentimentClassifier(nn.Module):
    """With the tutorial's initial weights."""

    def __init__(self, settings, row_count, class_count):
        super().__init__()
        self.embedding = nn.Embedding(row_count, settings.embedding_size)
        self.rnn = nn.LSTM(settings.embedding_size, settings.layers[0])
        self.dropout = nn.Dropout(settings.dropout)
        self.readout = nn.Linear(settings.layers[0], class_count)
        nn.init.uniform_(self.embedding.weight, 0, 0.01)
        nn.init.normal_(self.readout.weight, 0, 0.01)
        for block in (*self.rnn.weight_ih_l0.chunk(4), *self.rnn.weight_hh_l0.chunk(4)):
            nn.init.orthogonal_(block.detach())
        for bias in (self.rnn.bias_ih_l0, self.rnn.bias_hh_l0, self.readout.bias):
            nn.init.zeros_(bias)
        self.rnn.bias_hh_l0.requires_grad_(False)

    def forward(self, inputs, mask):
        outputs = self.rnn(self.embedding(inputs[..., 0]))[0]
        means = (outputs * mask[..., None]).sum(0) / mask.sum(0)[:, None]
        return self.readout(self.dropout(means))

    def compute_loss(self, inputs, targets, mask):
        return functional.cross_entropy(self(inputs, mask), targets)


class MusicModel(nn.Module):
    def __init__(self, settings, row_count, class_count):
        super().__init__()
        self.sweep_count = settings.k
        self.rnn = nn.RNN(KEY_COUNT, settings.layers[0])
        self.readout = nn.Linear(settings.layers[0], KEY_COUNT + settings.n_components)
        self.weights = nn.Parameter(0.01 * torch.randn(KEY_COUNT, settings.n_components))

    @torch.no_grad()
    def run_chains(self, frames, biases, sweep_count):
        visible_biases = biases[:, :KEY_COUNT].contiguous()
        hidden_biases = biases[:, KEY_COUNT:].contiguous()
        for _ in range(sweep_count):
            means = torch.addmm(hidden_biases, frames, self.weights).sigmoid_()
            hidden = torch.rand_like(means).lt_(means)
            means = torch.addmm(visible_biases, hidden, self.weights.T).sigmoid_()
            frames = torch.rand_like(means).lt_(means)
        return frames

    def compute_free_energies(self, frames, biases):
        preactivations = torch.addmm(biases[:, KEY_COUNT:], frames, self.weights)
        return -(frames * biases[:, :KEY_COUNT]).sum(1) - functional.softplus(preactivations).sum(1)

    def compute_loss(self, inputs, targets, mask):
        contexts = functional.pad(self.rnn(inputs)[0][:-1], (0, 0, 0, 0, 1, 0))
        biases = self.readout(contexts).flatten(0, 1)
        frames = inputs.flatten(0, 1)
        chains = self.run_chains(frames, biases, self.sweep_count)
        gaps = self.compute_free_energies(frames, biases) - self.compute_free_energies(
            chains, biases
        )
        return gaps @ mask.ravel() / mask.sum()

    @torch.inference_mode()
    def sample_pieces(self, piece_count, frame_count, sweep_count):
        state = torch.zeros(1, piece_count, self.rnn.hidden_size)
        silence = torch.zeros(piece_count, KEY_COUNT)
        frames = []
        for _ in range(frame_count):
            frames.append(self.run_chains(silence, self.readout(state[0]), sweep_count))
            state = self.rnn(frames[-1][None], state)[1]
        return torch.stack(frames)


MODEL_BY_TASK = {"tags": SlotFiller, "classes": SentimentClassifier, "frames": MusicModel}


class Trainer:
    """A model of `MODEL_BY_TASK` with its optimizer."""

    def __init__(self, task, settings, row_count, class_count):
        torch.set_flush_denormal(True)
        self.model = MODEL_BY_TASK[task](settings, row_count, class_count)
        self.normalizes_embeddings = task == "tags"
        if settings.optimizer == "adadelta":
            self.optimizer = torch.optim.Adadelta(self.model.parameters(), rho=0.95, foreach=True)
        else:
            self.optimizer = torch.optim.SGD(self.model.parameters(), settings.learning_rate)

    def run_epoch(self, batches):
        self.model.train()
        for batch in batches:
            inputs, targets, mask = map(torch.from_numpy, batch)
            self.optimizer.zero_grad()
            self.model.compute_loss(inputs, targets, mask).backward()
            self.optimizer.step()
            if self.normalizes_embeddings:
                table = self.model.embedding.weight.detach()
                table[inputs] = functional.normalize(table[inputs], dim=-1)

    @torch.inference_mode()
    def compute_mean_loss(self, batches):
        self.model.eval()
        losses = [self.model.compute_loss(*map(torch.from_numpy, batch)) for batch in batches]
        return np.average(losses, weights=[len(batch.targets) for batch in batches])

    @torch.inference_mode()
    def predict_batches(self, batches):
        self.model.eval()
        return [
            self.model(torch.from_numpy(inputs), torch.from_numpy(mask)).argmax(-1).numpy()
            for inputs, _, mask in batches
        ]

    def sample_pieces(self, *arguments):
        return self.model.sample_pieces(*arguments)
