"""The `dbnpipe` command: a thin wrapper around the Luigi tasks, with which it shares the cache."""

from typing import Any

import click

from dbnpipe.errors import InputError
from dbnpipe.store.locks import process_leases

from ..configuration import INTERRUPTED_EXIT_CODE, INTERRUPTED_MESSAGE
from ..luigi_setup import configure_luigi
from . import inference, inspection, interpretation, maintenance, training
from .options import import_option


class ErrorHandlingGroup(click.Group):
    """Report input errors, system errors and interrupts in one line, without a traceback."""

    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except BrokenPipeError:
            raise  # as in `dbnpipe predict ... | head`; click exits silently
        except (InputError, OSError, MemoryError) as error:
            raise click.ClickException(str(error) or "out of memory") from None
        except KeyboardInterrupt:
            click.echo(INTERRUPTED_MESSAGE, err=True)
            raise SystemExit(INTERRUPTED_EXIT_CODE) from None
        finally:
            process_leases.release_all()


COMMANDS = [
    *inspection.COMMANDS,
    *training.COMMANDS,
    *inference.COMMANDS,
    *interpretation.COMMANDS,
    *maintenance.COMMANDS,
]


@click.group(cls=ErrorHandlingGroup, commands=list(map(import_option, COMMANDS)))
@click.version_option(package_name="dbnpipe")
def main() -> None:
    """Pretrain stacked RBMs, unroll them into an autoencoder and fine-tune a classifier.

    \b
    dbnpipe run --dataset digits
    dbnpipe inspect sales.csv --label churned
    dbnpipe run --dataset sales.csv --label churned
    dbnpipe predict MODEL new.csv -o predictions.xlsx
    dbnpipe run --help
    """
    configure_luigi()
