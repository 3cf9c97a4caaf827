"""The stages that read and preprocess the dataset. Slow imports are lazy, for cached runs."""

from functools import cached_property
from pathlib import Path
from typing import Any

lazy import numpy as np
lazy from numpy.typing import NDArray

from dbnpipe.datasets.catalog import CATALOG
from dbnpipe.errors import InputError
from dbnpipe.settings import SettingsDict, settings_to_dict
from dbnpipe.settings.fields import VisibleUnitKinds
from dbnpipe.store.permissions import apply_mask, compute_artifact_mask
from dbnpipe.utils.file_hash import hash_file
lazy from dbnpipe.backend import IndexArray
lazy from dbnpipe.datasets.hashes import Hashes
lazy from dbnpipe.datasets.memmap_dataset import MemmapDataset, write_dataset
lazy from dbnpipe.datasets.splits import compute_split_keys
lazy from dbnpipe.estimators import load
lazy from dbnpipe.preprocessing import split_files
lazy from dbnpipe.preprocessing.preprocessor import PreprocessedData, Preprocessor
lazy from dbnpipe.retraining.compatibility import get_warm_start_blocker
lazy from dbnpipe.serialization.model_files import write_model
lazy from dbnpipe.tables.conversion import convert_to_schema
lazy from dbnpipe.training_streams import open_training_stream
lazy from dbnpipe.utils.blockwise import Rows, RowSubset, load_memmap

from .stage import Stage


class Download(Stage):
    """Read the dataset, and store its rows and labels as numeric arrays."""

    products = ("dataset.json",)

    @property
    def version(self) -> int:  # type: ignore[override]
        """The built-in datasets have their own version, as they do not use the file readers."""
        return 3 if self.dataset.location in CATALOG else 6

    def settings(self) -> SettingsDict:
        source = self.dataset
        is_label_file = Path(source.label).is_absolute()  # `source.digest` covers its content
        split_columns = {"group": self.recipe.split.group, "time": self.recipe.split.time}
        return {
            "content": source.digest,
            "label": "" if is_label_file else source.label,
            **self.recipe.data.to_key_dict(),
            **{f"split.{key}": name for key, name in split_columns.items() if name},
            **({"structured_task": source.structured_task} if source.structured_task else {}),
        }

    def build(self, directory: Path) -> None:
        settings = self.recipe.data
        scratch_directory = self.fit_context.scratch_directory
        split = self.recipe.split
        with open_training_stream(self.dataset, settings, split, scratch_directory) as stream:
            write_dataset(stream, directory, settings)
        self.dataset.check_unchanged()

    def load_dataset(self) -> MemmapDataset:
        """Memory-map the stored dataset."""
        return MemmapDataset(self.output().path)


class Preprocess(Stage):
    """Split the dataset, and fit the preprocessor to the training split.

    In the methods, `split` is "train", "validation" or "test".
    """

    version = 3
    products = ("preprocessor", "train_index.npy", "validation_index.npy", "test_index.npy")

    @cached_property
    def source(self) -> Download:
        """The stage that holds the dataset."""
        return self.clone(Download)

    def requires(self) -> dict[str, Stage]:
        return {"source": self.source}

    def settings(self) -> SettingsDict:
        settings: SettingsDict = {"split": settings_to_dict(self.recipe.split)}
        if self.warm_from:  # the saved model's preprocessor is reused
            return settings | {"warm_from": hash_file(Path(self.warm_from, "model.json"))}
        if self.embeds_categories:
            settings["embeds_categories"] = True
        if self.visible_kinds != "auto":
            settings["visible"] = self.visible_kinds
        return settings | settings_to_dict(self.recipe.preprocess)

    @property
    def visible_kinds(self) -> VisibleUnitKinds:
        """The `visible` setting of the run's first model if it affects the output, else "auto"."""
        first_section = next(iter(self.recipe.sections.values()))
        visible = getattr(first_section, "visible_kinds", "auto")
        kinds = set(visible.values()) if isinstance(visible, dict) else {visible}
        is_relevant = self.recipe.preprocess.bins or kinds & {"categorical", "replicated_softmax"}
        return visible if is_relevant else "auto"

    @property
    def embeds_categories(self) -> bool:
        """Whether the run's final model may need more categories than have one-hot columns."""
        is_labeled_file = self.dataset.has_labels and self.dataset.location not in CATALOG
        return is_labeled_file and self.recipe.allows_embeddings

    @property
    def feeds_table_ensemble(self) -> bool:
        """Whether the run's final model is the default for a table. This reads the output."""
        return self.embeds_categories and load(self.product()).suits_embeddings

    def build(self, directory: Path) -> None:
        if self.warm_from:  # the later stages, which continue that model, inherit the mask
            model_files = [Path(self.warm_from, "model.json")]
            apply_mask(directory, compute_artifact_mask(model_files, Path(self.store)))
        dataset = self.source.load_dataset()
        indices_by_split = split_files.write_split_indices(directory, dataset, self.recipe.split)
        preprocessor = self._create_preprocessor(dataset, indices_by_split["train"])
        write_model(preprocessor, directory / "preprocessor")
        if self.recipe.data.ratings or self.recipe.structured_task:
            return
        rows = convert_to_schema(dataset.rows, dataset.metadata.schema, preprocessor.schema)
        split_files.write_preprocessed_rows(
            directory, preprocessor, rows, indices_by_split, is_sparse=dataset.metadata.is_sparse
        )

    def load_array(self, name: str) -> NDArray[Any]:
        """Memory-map the product `name.npy`, such as "train_index"."""
        return load_memmap(self.product(f"{name}.npy"))

    def load_indices(self, split: str) -> IndexArray:
        """Return the indices of the dataset's rows that belong to `split`."""
        return split_files.load_split_indices(self.output().path, split)

    def count_rows(self, split: str) -> int:
        """Return the number of rows in `split`."""
        return len(self.load_indices(split))

    def load_split(self, split: str) -> PreprocessedData:
        """Return the preprocessed rows of "train" or "validation", which `fit` accepts as X."""
        dataset = self.source.load_dataset()
        return split_files.load_preprocessed_split(
            self.output().path, split, load(self.product()), dataset, self._convert_rows(dataset)
        )

    def load_trainable_split(self, split: str) -> PreprocessedData:
        """Like `load_split`, with the weights and keys by which an ensemble trains on both."""
        dataset = self.source.load_dataset()
        indices = self.load_indices(split)
        data = self.load_split(split)
        weights = dataset.load_optional_array("weights")  # on one scale for both splits
        data.sample_weight = None if weights is None else weights[indices]
        data.split_keys = self._split_keys[indices]
        data.is_trainable = split == "validation"
        return data

    @cached_property
    def _split_keys(self) -> Hashes:
        dataset = self.source.load_dataset()
        groups = dataset.load_optional_array("groups")
        return compute_split_keys(
            dataset.rows, dataset.metadata.schema, dataset.identifiers, groups
        )

    def load_validation_split(self) -> PreprocessedData | None:
        """Return the preprocessed validation rows, or None if there are none."""
        return self.load_split("validation") if self.count_rows("validation") else None

    def load_raw_rows(self, split: str) -> RowSubset:
        """Return the raw rows of `split`, in the preprocessor's columns and category codes."""
        return RowSubset(self._convert_rows(self.source.load_dataset()), self.load_indices(split))

    def load_labels(self, split: str) -> tuple[IndexArray, NDArray[Any]]:
        """Return the positions within `split` of the labeled rows, and their labels."""
        return self.source.load_dataset().get_labels(self.load_indices(split))

    def load_labels_with_missing(self, split: str) -> NDArray[Any]:
        """Return one label per row of `split`, with None for an unlabeled row."""
        labeled_positions, labels = self.load_labels(split)
        all_labels = np.full(self.count_rows(split), None)
        all_labels[labeled_positions] = labels
        return all_labels

    def _create_preprocessor(
        self, dataset: MemmapDataset, train_indices: IndexArray
    ) -> Preprocessor:
        if self.recipe.data.ratings:  # every user and item keeps its code
            if not dataset.metadata.schema:
                raise InputError(f"{self.dataset} is not a table of users, items and ratings")
            return Preprocessor(2, schema=dataset.metadata.schema)
        if self.recipe.structured_task and not self.warm_from:  # the model preprocesses them
            return Preprocessor(1)
        if not self.warm_from:
            return split_files.fit_preprocessor(
                dataset,
                train_indices,
                self.recipe.preprocess,
                embeds_categories=self.embeds_categories,
                visible=self.visible_kinds,
            )
        model = load(self.warm_from)
        blocker = get_warm_start_blocker(model, dataset, train_indices)
        if blocker:
            raise InputError(f"cannot warm-start from warm_from={self.warm_from}: {blocker}")
        return model.preprocessor_

    def _convert_rows(self, dataset: MemmapDataset) -> Rows:
        if not dataset.metadata.schema:
            return dataset.rows
        return convert_to_schema(dataset.rows, dataset.metadata.schema, load(self.product()).schema)
