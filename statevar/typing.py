"""The types that statevar's signatures name, for annotating your own code."""

from statevar._util.trees import PyTree
from statevar.checkpoints.renaming import Convert, Rename
from statevar.checkpoints.save_restore import RestoreReport
from statevar.checkpoints.stores.locations import PathLike
from statevar.graph.filters import Filter
from statevar.graph.own_terms import Constrained
from statevar.graph.paths import Target
from statevar.models.capturing import Edit
from statevar.reports.statistics import Column, Statistics
from statevar.reports.summary import Row, Summary
from statevar.transforms.as_function import OfParameters
from statevar.transforms.jit import Jitted
from statevar.transforms.placement import Specs

__all__ = [
    "Column",
    "Constrained",
    "Convert",
    "Edit",
    "Filter",
    "Jitted",
    "OfParameters",
    "PathLike",
    "PyTree",
    "Rename",
    "RestoreReport",
    "Row",
    "Specs",
    "Statistics",
    "Summary",
    "Target",
]
