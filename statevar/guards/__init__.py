"""Learning which Python state a trace read, and noticing when that changes.

While a function is traced:

- `running` has Python report each instruction of the user's code, and a `follower` keeps up with
  the values that those handle. It has a `stack` of its own, and `instructions`, `operands` and
  `calls` say what each instruction reads.
- What was read goes into a `notebook`, under the id of the object that it was read from.

When the trace has ended:

- `making` has a `survey` go from the function to each object that it can reach, by the rules in
  `of_code` and `of_data`, and make a `Guard` for each note. `closures` tells apart the functions
  that share their code.
- `places` says how to repeat a read, `expectations` when its result counts as unchanged, and
  `snapshots` and `members` when a library's object and a search for variables do.

Before a cached trace is used, `checking` tests its guards, with a function that `polling` writes.
"""

from statevar.guards.checking import Guards, Reason, accepting_own_changes
from statevar.guards.expectations import is_compared_array, is_value, items_of
from statevar.guards.running import taking_notes

__all__ = [
    "Guards",
    "Reason",
    "accepting_own_changes",
    "is_compared_array",
    "is_value",
    "items_of",
    "taking_notes",
]
