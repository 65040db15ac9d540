import gc

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)

#: These compare bits, run for long, or are about what the compiler makes of a step.
_OPTIMIZED = (
    "examples",
    "test_checkpoint",
    "test_model_files",
    "test_pack_math",
    "test_shipping",
    "test_speed_is_invisible",
)


@pytest.fixture(autouse=True, scope="module")
def quick_compilation(request):
    """Most tests spend their time on compiling programs that then run once."""
    is_quick = not any(name in _OPTIMIZED for name in (request.path.parent.name, request.path.stem))
    jax.config.update("jax_disable_most_optimizations", is_quick)


@pytest.fixture(autouse=True, scope="module")
def quick_collection():
    """JAX's caches grow to millions of objects, which each collection would go through again."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def optimized():
    """For one test that compares closely, in a file that otherwise compiles quickly."""
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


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


@pytest.fixture
def watcher_never_fails(caplog):
    """The watcher keeps its own errors from users, and only logs them."""
    with caplog.at_level("DEBUG", logger="statevar"):
        yield
    failures = [record for record in caplog.get_records("call") if record.exc_info]
    assert not failures, caplog.handler.format(failures[0])
