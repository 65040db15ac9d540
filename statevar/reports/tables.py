"""Where version 1 pickles look for `Table`."""

from statevar.reports.render.tables import Table

__all__ = ["Table"]
