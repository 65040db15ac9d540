"""Priors that read other variables, and `sample_priors`, against the same models in NumPyro."""

import copy

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, autoguide
from numpyro.infer.util import log_density

import statevar as sv

# Rubin's eight schools.
EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
KEY = jax.random.key(0)


class Schools(sv.Module):
    def __init__(self):
        # Its path comes first, although it must be sampled last.
        self.effects = sv.TrainVar((8,), prior=lambda: dist.Normal(self.mu, self.tau.value))
        self.mu = sv.TrainVar(1.0, prior=dist.Normal(0.0, 5.0))
        self.tau = sv.TrainVar(2.0, transform=sv.positive(), prior=dist.HalfCauchy(5.0))
        self.errors = sv.Parameter(ERRORS)

    def posterior(self, observed=None):
        with sv.sample_priors(self):
            numpyro.sample("y", dist.Normal(self.effects, self.errors.value), obs=observed)


def in_numpyro(observed=None):
    tau = numpyro.sample("tau", dist.HalfCauchy(5.0))
    mu = numpyro.sample("mu", dist.Normal(0.0, 5.0))
    effects = numpyro.sample("effects", dist.Normal(mu, tau).expand([8]).to_event(1))
    numpyro.sample("y", dist.Normal(effects, ERRORS), obs=observed)


def nuts(model):
    kernel = NUTS(model, max_tree_depth=3)
    chain = MCMC(kernel, num_warmup=4, num_samples=4, progress_bar=False)
    chain.run(KEY, EFFECTS)
    return chain.get_samples()


def svi(model):
    fit = SVI(model, autoguide.AutoNormal(model), numpyro.optim.Adam(0.1), Trace_ELBO())
    return fit.run(KEY, 20, EFFECTS, progress_bar=False).params


def predictive(model):
    prior = Predictive(model, num_samples=3)(KEY)
    return prior, Predictive(model, {"mu": prior["mu"], "tau": prior["tau"]})(KEY)


@pytest.mark.parametrize("infer", [nuts, svi, predictive])
def test_eight_schools(infer, monkeypatch):
    monkeypatch.setattr(jax, "clear_caches", lambda: pytest.fail("JAX's caches were emptied"))
    model, expected = Schools(), infer(in_numpyro)
    before = sv.variables(model).dict_data()
    for run in (infer, lambda posterior: sv.jit(lambda: infer(posterior))()):
        pairs = zip(jax.tree.leaves(run(model.posterior)), jax.tree.leaves(expected), strict=True)
        for ours, theirs in pairs:
            assert_allclose(ours, theirs, rtol=5e-3, atol=5e-3)
    jax.tree.map(np.testing.assert_array_equal, sv.variables(model).dict_data(), before)
    model.mu, model.tau = 3.0, 4.0


def test_log_prior_follows_the_variables_that_a_prior_reads():
    def by_hand(values):
        mu, tau, effects = values["mu"], values["tau"], values["effects"]
        own = dist.Normal(0.0, 5.0).log_prob(mu) + dist.HalfCauchy(5.0).log_prob(tau)
        return own + dist.Normal(mu, tau).log_prob(effects).sum()

    model = Schools()
    own = sv.constrained(model)
    slopes = sv.jit(sv.grad(lambda: sv.log_prior(model), wrt=own))
    for model.mu in (1.0, -3.0):
        expected = jax.grad(by_hand)(own.dict_data())
        for path, slope in slopes().items():
            assert_allclose(slope, expected[path], rtol=1e-5)


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda model: sv.map_values(jnp.copy, model)])
def test_the_priors_of_a_copy_read_the_copy(copied):
    twin, expected = copied(Schools()), Schools()
    twin.mu = expected.mu = 4.0
    assert_allclose(sv.log_prior(twin), sv.log_prior(expected))


class WithMethod(Schools):
    def __init__(self):
        super().__init__()
        self.effects.prior = self.prior_of_effects

    def prior_of_effects(self):
        return dist.Normal(self.mu, self.tau.value)


def test_a_prior_that_is_a_method_follows_its_model_into_a_copy_and_a_file(tmp_path):
    model, expected = WithMethod(), Schools()
    sv.save_model(tmp_path / "model", model)
    loaded = sv.load_model(tmp_path / "model", allow=[WithMethod, "numpyro"])
    for twin in (copy.deepcopy(model), loaded):
        twin.mu = expected.mu = 4.0
        assert_allclose(sv.log_prior(twin), sv.log_prior(expected))


def test_a_distribution_that_copied_a_variable_warns():
    mu = sv.TrainVar(1.0)
    with pytest.warns(sv.StateWarning, match="lambda"):
        sv.TrainVar((2,), prior=dist.Normal(mu, jnp.ones(2)))


def sampled(model):
    with numpyro.handlers.seed(rng_seed=0), sv.sample_priors(model):
        pass


@pytest.mark.parametrize("use", [sv.log_prior, sampled])
def test_a_circle_is_named(use):
    model = Schools()
    model.mu.prior = lambda: dist.Normal(model.effects.mean(), 1.0)
    with pytest.raises(sv.StateError, match="effects -> mu -> effects"):
        use(model)
    assert model.mu == 1


@pytest.mark.parametrize("prior", [dist.Normal(0.0, 1.0), distrax.Normal(0.0, 1.0)])
def test_a_prior_that_is_wider_than_the_bounds_is_cut_to_them(prior):
    model = sv.Module()
    model.rates = sv.TrainVar(jnp.ones(2), transform=sv.positive(), prior=prior)

    def program():
        with sv.sample_priors(model):
            numpyro.deterministic("seen", model.rates)

    drawn = Predictive(program, num_samples=2000)(KEY)
    assert drawn["rates"].min() > 0
    assert_allclose(drawn["seen"], drawn["rates"], rtol=1e-4)
    assert_allclose(drawn["rates"].mean(0), np.sqrt(2 / np.pi), rtol=0.05)
    density, _ = log_density(program, (), {}, {"rates": model.rates.value})
    assert_allclose(density, sv.log_prior(model), rtol=1e-6)


def test_a_target_with_no_prior_is_refused():
    with pytest.raises(sv.StateError, match="prior="):
        sampled(sv.TrainVar(1.0))


def test_a_variable_that_numpyro_gives_to_numpy_names_the_fix():
    model = Schools()
    model.effects.prior = lambda: dist.Normal(model.mu, model.tau)
    with pytest.raises(Exception, match=r"\.value"):
        sv.grad(sv.jit(lambda: sv.log_prior(model)), wrt=model)()


def test_a_copy_follows_defaults_helpers_and_methods_too():
    model = WithMethod()
    method = model.prior_of_effects

    def helper(tau=model.tau):
        return tau.value

    for prior in (lambda: dist.Normal(model.mu, helper()), lambda: method()):
        model.effects.prior = prior
        twin, expected = copy.deepcopy(model), Schools()
        twin.tau = expected.tau = 4.0
        assert_allclose(sv.log_prior(twin), sv.log_prior(expected))
    assert_allclose(sv.log_prior(model.effects), dist.Normal(1, 2).log_prob(jnp.zeros(8)).sum())


def test_a_hierarchical_prior_that_has_to_be_cut_warns():
    model = Schools()
    model.tau.prior = lambda: dist.Normal(model.mu.value, 9.0)
    with pytest.warns(sv.StateWarning, match="TruncatedNormal"):
        sampled(model)
