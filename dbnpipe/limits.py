"""Upper bounds on the size of input. docs/formats.md lists them."""

from dbnpipe.errors import InputError

MAX_TABLE_COLUMNS = 100_000
MAX_ARRAY_COLUMNS = 2**20
MAX_ENERGY_COLUMNS = 4096  # after preprocessing; the Gaussian's covariance is quadratic in this
MAX_SPARSE_ROWS = 10**9
MAX_CATEGORIES = 100_000  # per column
MAX_CLASSES = 10_000
MAX_MASK_CLASSES = 1000  # each pixel has one logit per class
MAX_DOCUMENT_LENGTH = 10**6  # words in a row of replicated softmax units
MAX_REWEIGHTED_ROWS = 500_000  # the time is quadratic in this
MAX_COUPLED_UNITS = 30_000  # a matrix of couplings is quadratic in this
MAX_SEQUENCE_LENGTH = 10**6  # steps; training stores several values per step and unit
MAX_LINE_BYTES = 2**26
MAX_IMAGE_PIXELS = 80_000_000
MAX_WORKBOOK_BYTES = 2**30  # decompressed; a workbook is loaded into memory
MAX_WORKBOOK_CELLS = 100_000_000
MAX_DECOMPRESSED_BYTES = 2**40
MAX_COMPRESSION_RATIO = 500
RATIO_CHECK_THRESHOLD_BYTES = 2**27  # below this decompressed size, any ratio is accepted


def check_limit(limit: int, count: int, unit: str, subject: object) -> None:
    """Raise an InputError "`subject` has `count` `unit`, ..." if `count` exceeds `limit`."""
    if count > limit:
        raise InputError(f"{subject} has {count:,} {unit}, and the limit is {limit:,}")
