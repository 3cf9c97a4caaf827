"""Reading and writing a model directory: `model.json` and the safetensors file that it names."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import msgspec
import safetensors.numpy

from dbnpipe.errors import InputError
from dbnpipe.serialization.codec import decode_value, encode_value
from dbnpipe.serialization.migrations import migrate_document
from dbnpipe.serialization.schema import FORMAT_VERSION, Document, Tensors
from dbnpipe.utils.atomic_io import write_atomically

DOCUMENT_FILENAME = "model.json"


def write_model(model: object, path: str | os.PathLike[str]) -> None:
    """Write `model` to the directory `path`, replacing any model in it atomically.

    Parameters
    ----------
    model : object
        An instance of a class that is registered with `serializable`.
    path : path-like
        Created if it does not exist. Other files in it are kept.
    """
    tensors: Tensors = {}
    encoded_model = encode_value(model, "model", tensors)
    weights = safetensors.numpy.save(tensors)
    document = Document(FORMAT_VERSION, hashlib.sha256(weights).hexdigest(), encoded_model)
    text = json.dumps(msgspec.to_builtins(document), indent=1, allow_nan=False)

    directory = Path(path)
    directory.mkdir(parents=True, exist_ok=True)
    weights_path = _get_weights_path(directory, document)
    previous_weights_path = weights_path
    if (directory / DOCUMENT_FILENAME).exists():
        previous_weights_path = _get_weights_path(directory, _read_document(directory))
    # The weights are named by their digest, so the previous model stays valid until the
    # document is replaced.
    write_atomically(weights_path, weights)
    write_atomically(directory / DOCUMENT_FILENAME, text.encode())
    if previous_weights_path != weights_path:
        previous_weights_path.unlink(missing_ok=True)


def read_model(path: str | os.PathLike[str]) -> Any:
    """Read a model of any released format. The modules of its types must have been imported."""
    directory = Path(path).resolve()  # a `latest` link may be retargeted between the two reads
    document = _read_document(directory)
    try:
        weights = _get_weights_path(directory, document).read_bytes()
        if hashlib.sha256(weights).hexdigest() != document.sha256:
            raise ValueError("its weights do not match their digest")
        if not isinstance(document.model, dict):
            raise ValueError(f"{DOCUMENT_FILENAME} has no object under 'model'")
        tensors = safetensors.numpy.load(weights)
        return decode_value(migrate_document(document, tensors).model, tensors)
    except (FileNotFoundError, LookupError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"the model in {directory} is damaged: {error}") from None


def _read_document(directory: Path) -> Document:
    try:
        content = (directory / DOCUMENT_FILENAME).read_bytes()
        document = msgspec.json.decode(content, type=Document)
    except (OSError, msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{directory} contains no readable dbnpipe model: {error}") from None
    if document.format > FORMAT_VERSION:
        raise InputError(
            f"the model in {directory} has format {document.format}, but this version reads "
            f"formats up to {FORMAT_VERSION}; upgrade dbnpipe"
        )
    return document


def _get_weights_path(directory: Path, document: Document) -> Path:
    # Parsing the digest as a number keeps path separators out of the file name.
    return directory / f"weights-{int(document.sha256[:16], 16):016x}.safetensors"
