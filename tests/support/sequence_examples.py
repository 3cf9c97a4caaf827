"""Small generated data sets of sequences."""

import numpy as np

CITIES = ["boston", "denver", "new york", "las vegas"]
FAST_SETTINGS = {"layers": (16,), "embedding_size": 8, "batch_size": 8, "random_state": 0}


def create_requests(count, seed=0):
    """Return token lists and their tags. A city's tag depends on the word before it."""
    generator = np.random.default_rng(seed)
    examples = []
    for index in range(count):
        tokens = ["flight", f"f{seed}x{index}"]
        tags = ["O", "O"]
        for role in generator.permutation(["from", "to"]).tolist():
            words = generator.choice(CITIES).split()
            tokens += [role, *words]
            tags += ["O", f"B-{role}", f"I-{role}"][: 1 + len(words)]
        examples.append((tokens, tags))
    return tuple(map(list, zip(*examples, strict=True)))


def create_reviews(count, seed=0):
    """Return texts, and classes that depend on the order of two words."""
    generator = np.random.default_rng(seed)
    labels = generator.choice(["neg", "pos"], count).tolist()
    phrases = {"pos": "bad, then good.", "neg": "good, then bad."}
    fillers = [" ".join(generator.choice(list("abcdefgh"), 5)) for _ in labels]
    return [f"{words} {phrases[y]}" for words, y in zip(fillers, labels, strict=True)], labels


def format_conll(X, y, separator="\t"):
    sentences = (zip(tokens, tags, strict=True) for tokens, tags in zip(X, y, strict=True))
    return "\n".join("".join(f"{a}{separator}{b}\n" for a, b in pairs) for pairs in sentences)
