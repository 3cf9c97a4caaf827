"""Recipe validation for the families whose layers may start from another section's model."""

from collections.abc import Sequence

from dbnpipe.families.family import HiddenSizes, SectionContext
from dbnpipe.settings import count_reused_layers


def resolve_hidden_sizes(
    section: str,
    requested_sizes: HiddenSizes | None,
    default_sizes: Sequence[int],
    context: SectionContext,
) -> HiddenSizes:
    """Return a section's hidden layers, which must be the first ones of any start model."""
    if context.start_settings is None:
        return requested_sizes or default_sizes
    if context.start_sizes != "auto":  # otherwise `fit` checks them, once the data are known
        count_reused_layers(context.start_sizes, requested_sizes, f"{section}.")
    return requested_sizes or context.start_sizes
