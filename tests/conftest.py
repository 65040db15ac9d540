import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)


@pytest.fixture
def compilations():
    """A list that gains an item at every XLA compilation."""
    seen = []

    def listen(event, duration, **kwargs):
        if event.endswith("backend_compile_duration"):
            seen.append(kwargs.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def no_leaks():
    with jax.checking_leaks():
        yield
