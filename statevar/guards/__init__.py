"""Learning which Python state a trace read, and noticing when that changes.

- `running` lists the user's code that runs while a function is traced.
- `bytecode` finds in that code the chains to data, such as `self.config["rate"]`, and `code_uses`
  puts them together.
- `reads` follows the chains through the live objects, by the rules in `of_data` and `of_code`.
  A `survey` keeps the `Guard` that is left at each step, and `places` says how to take it again.
- `expectations` says when a value counts as unchanged, and `members` when a search does.
- `guards` checks them all before a cached trace is used, and says what changed.
"""
