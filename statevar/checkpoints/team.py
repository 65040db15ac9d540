"""Agreement between the processes of `jax.distributed`, so that all succeed or all fail."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from statevar import _jax
from statevar.checkpoints.formats.entries import DamagedError
from statevar.errors import CheckpointError

T = TypeVar("T")

_TIMEOUT_MINUTES = 30
_operations = itertools.count()


class Team:
    """The processes in one operation. Each makes its own, in the same order as the others.

    Messages go through the coordination service and never through devices, so a background save
    cannot get between the collectives of a training step.
    """

    def __init__(self) -> None:
        self.size, self.rank = jax.process_count(), jax.process_index()
        self._prefix = f"statevar/{next(_operations)}"
        self._round = 0

    def gather(self, work: Callable[[], T]) -> list[T]:
        """Run `work` everywhere, and give every process all the results, which must suit JSON."""
        if self.size == 1:
            return [work()]
        try:
            result = work()
        except Exception as error:
            self._exchange({"error": str(error), "damaged": isinstance(error, DamagedError)}, error)
            raise
        return [reply["result"] for reply in self._exchange({"result": result}, None)]

    def lead(self, work: Callable[[], T]) -> T:
        """Run `work` in process 0, and give every process its result."""
        return self.gather(lambda: work() if self.rank == 0 else None)[0]  # type: ignore[return-value]

    def each(self, work: Callable[[], T]) -> T:
        """Run `work` everywhere, and give each process its own result once all have one."""
        results = []
        self.gather(lambda: results.append(work()))
        return results[0]

    def _exchange(self, message: dict[str, Any], own_error: Exception | None) -> list[Any]:
        client = _jax.coordination_client()
        self._round += 1
        key, timeout = f"{self._prefix}/{self._round}", _TIMEOUT_MINUTES * 60_000
        try:
            client.key_value_set(f"{key}/{self.rank}", json.dumps(message))
            client.wait_at_barrier(f"{key}/written", timeout)
            found = dict(client.key_value_dir_get(key))
            client.wait_at_barrier(f"{key}/read", timeout)
            client.key_value_delete(f"{key}/{self.rank}")
        except jax.errors.JaxRuntimeError as error:
            raise CheckpointError(
                f"Another process died, or did not arrive within {_TIMEOUT_MINUTES} minutes. Every "
                f"process must make the same calls to save and restore, in one order. {error}"
            ) from error
        replies = [json.loads(found[f"{key}/{rank}"]) for rank in range(self.size)]
        for rank, reply in enumerate(replies):
            if "error" in reply and rank == self.rank:
                break
            if "error" in reply:  # all raise the first failure, and so take the same path next
                kind = DamagedError if reply["damaged"] else CheckpointError
                raise kind(f"Process {rank} reports: {reply['error']}") from own_error
        return replies
