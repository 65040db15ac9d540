"""The key-value store and barriers of `jax.distributed`."""

from __future__ import annotations

from typing import Protocol

from statevar._jax.assumptions import unsupported


class CoordinationClient(Protocol):
    def key_value_set(self, key: str, value: str, /) -> None: ...
    def key_value_dir_get(self, key: str, /) -> list[tuple[str, str]]: ...
    def key_value_delete(self, key: str, /) -> None: ...
    def wait_at_barrier(self, name: str, timeout_ms: int, /) -> None: ...


def coordination_client() -> CoordinationClient:
    """This process's connection to the others. It has no public name in JAX or in Orbax."""
    from jax.experimental import multihost_utils

    try:
        client = multihost_utils.distributed.global_state.client  # type: ignore[attr-defined]
    except AttributeError as error:
        raise unsupported("jax.distributed keeps its client in `global_state`") from error
    if client is None:
        raise RuntimeError("JAX sees several processes, so call jax.distributed.initialize first.")
    return client
