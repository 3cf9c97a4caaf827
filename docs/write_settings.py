"""Prints docs/settings.md from the fields in dbnpipe/settings/. A test keeps the two equal."""

import json
from dataclasses import fields
from typing import Literal, get_args, get_origin

from dbnpipe import settings
from dbnpipe.settings.fields import get_setting_types

PAGE = """# Settings

A recipe's section and its estimator take the same settings. Those marked * belong to estimators
alone. `python docs/write_settings.py > docs/settings.md` writes this page from the code."""
TABLES = {
    "Data": {"`[data]`": settings.DataSettings},
    "Split": {"`[split]`": settings.SplitSettings},
    "Preprocessing": {
        "`[preprocess]`": settings.PreprocessSettings,
        "`Whitener`": settings.WhitenerSettings,
    },
    "Pretraining": {
        "`[pretrain]`, `DBN`": settings.DBNSettings,
        "`RBM`": settings.RBMSettings,
        "`ConvolutionalRBM`": settings.ConvolutionalRBMSettings,
        "`Autoencoder`": settings.AutoencoderSettings,
    },
    "Joint training": {
        "`[dbm]`, `DBM`": settings.DBMSettings,
        "`ShapeBM`": settings.ShapeBMSettings,
        "`BoltzmannMachine`": settings.BoltzmannMachineSettings,
    },
    "Energies": {"`[energy]`, `EnergyModel`": settings.EnergySettings},
    "Contrastive embeddings": {
        "`[contrastive]`, `ContrastiveEncoder`": settings.ContrastiveSettings
    },
    "Spikes": {"`[spiking]`, `SpikingRBM`": settings.SpikingSettings},
    "Networks": {
        "`[autoencoder]`, `DeepAutoencoder`": settings.DeepAutoencoderSettings,
        "`[classifier]`, `DBNClassifier`, `DBNRegressor`": settings.ClassifierSettings,
    },
}


def declarations(kind, name):
    """A setting's fields, from the class itself back to the one that first declares it."""
    every = (vars(base).get("__dataclass_fields__", {}).get(name) for base in kind.__mro__)
    return [field for field in every if field]


def meaning(kind, name):
    declared = declarations(kind, name)
    doc = next(field.metadata["doc"] for field in declared if field.metadata["doc"])
    if get_origin(hint := get_setting_types(kind)[name]) is Literal:
        return ", ".join(f"`{choice}`" for choice in get_args(hint)) + f": {doc}"
    return doc


def default(kind, name):
    if not (declared := declarations(kind, name)):
        return ""
    return "unset" if declared[0].default is None else f"`{json.dumps(declared[0].default)}`"


def page():
    lines = [PAGE]
    for title, kinds in TABLES.items():
        lines += ["", f"## {title}", "", f"| Setting | {' | '.join(kinds)} | Meaning |"]
        lines.append("|---" * (len(kinds) + 2) + "|")
        found = {field.name: field for kind in kinds.values() for field in fields(kind)}
        for name, field in found.items():
            owners = [kind for kind in kinds.values() if declarations(kind, name)]
            meanings = ".<br>".join(dict.fromkeys(meaning(kind, name) for kind in owners))
            defaults = " | ".join(default(kind, name) for kind in kinds.values())
            mark = "" if field.metadata["in_recipe"] else "*"
            lines.append(f"| `{name}`{mark} | {defaults} | {meanings} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(page())
