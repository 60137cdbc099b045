"""The package's inner entry points, with the flat arguments of its public ones."""

from ggufsmith.base.context import Context
from ggufsmith.model import loading
from ggufsmith.source import checkpoint


def noting(notes):
    return Context(on_note=None if notes is None else notes.append)


def open_checkpoint(source, notes=None, **options):
    return checkpoint.open_checkpoint(source, checkpoint.SourceOptions(**options), noting(notes))


def load_model(source, **options):
    return loading.load_model(source, checkpoint.SourceOptions(**options), loading.ModelOptions(), Context())
