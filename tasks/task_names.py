"""The base class that keeps the names of dbnpipe's tasks apart from those of a user's tasks."""

import luigi
from luigi.task_register import Register

FALLBACK_NAMESPACE = "dbnpipe"


def is_builtin_task(task_type: type) -> bool:
    return task_type.__module__.startswith(f"{__package__}.")


class NamespacedTask(luigi.Task):
    """A task that Luigi knows as `Name`, or as `dbnpipe.Name` if a user's task has that name."""

    @classmethod
    def get_task_namespace(cls) -> str:
        if is_builtin_task(cls) and any(
            other.__name__ == cls.__name__
            and not is_builtin_task(other)
            and not other.get_task_namespace()
            for other in Register._reg  # the public lookups call this method
        ):
            return FALLBACK_NAMESPACE
        return super().get_task_namespace()

    @property
    def stable_name(self) -> str:
        """The name in cache keys and in the store, which other tasks do not affect."""
        return type(self).__name__ if is_builtin_task(type(self)) else self.task_family
