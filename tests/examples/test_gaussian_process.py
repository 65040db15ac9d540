"""The Gaussian process, against scikit-learn's and against one in NumPy."""

import re

import jax
import numpy as np
import pytest
import scipy.linalg
import scipy.stats
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ExpSineSquared, WhiteKernel
from threadpoolctl import threadpool_limits

import statevar as sv
from examples import gaussian_process as example


def kernel_like(model):
    trend, seasons, weather = (
        (float(kernel.scale) ** 2, float(kernel.length)) for kernel in model.kernels.values()
    )
    yearly = ExpSineSquared(seasons[1], periodicity=1.0, periodicity_bounds="fixed")
    noise = WhiteKernel(float(model.noise) ** 2)
    return trend[0] * RBF(trend[1]) + seasons[0] * yearly + weather[0] * RBF(weather[1]) + noise


@jax.enable_x64(True)
@pytest.mark.slow
def test_without_priors_it_matches_scikit_learn():
    times, values = example.load_data()
    model = example.GaussianProcess(times[:96], values[:96], has_priors=False)
    data = times[:96, None], values[:96] - model.offset
    theirs = GaussianProcessRegressor(kernel_like(model), alpha=0).fit(*data)
    example.fit(model)
    assert model.noise.dtype == np.float64
    np.testing.assert_allclose(model.log_likelihood(), theirs.log_marginal_likelihood(), atol=1e-3)

    # With the very same hyperparameters, only rounding differs.
    same = GaussianProcessRegressor(kernel_like(model), alpha=0, optimizer=None).fit(*data)
    np.testing.assert_allclose(model.log_likelihood(), same.log_marginal_likelihood(), rtol=1e-8)
    mean, deviation = model.predict(times)
    for regressor, tolerance in ((same, 1e-7), (theirs, 2e-2)):
        expected = regressor.predict(times[:, None], return_std=True)
        np.testing.assert_allclose((mean - model.offset, deviation), expected, atol=tolerance)


@pytest.mark.slow
def test_the_samples_of_the_reloaded_model_surround_its_mode(tmp_path, capsys):
    example.main(["--samples", "60", "--directory", str(tmp_path)])
    rows = re.findall(r"([\d.]+) \+-.*from +([\d.]+) to +([\d.]+)", capsys.readouterr().out)
    assert len(rows) == 7
    assert all(float(low) < float(mode) < float(high) for mode, low, high in rows)
    assert (tmp_path / "fit.png").read_bytes().startswith(b"\x89PNG")


#: In the order of their paths.
GUESSES = np.array([1.5, 3.0, 30.0, 30.0, 0.7, 0.5, 0.3])


def log_posterior(hyperparameters, times, values):
    (*pairs, noise), distance = hyperparameters, times[:, None] - times
    covariance = noise**2 * np.eye(len(times))
    distances = 2 * np.sin(np.pi * distance), distance, distance
    for length, scale, each in zip(pairs[::2], pairs[1::2], distances, strict=True):
        covariance += scale**2 * np.exp(-0.5 * (each / length) ** 2)
    factor = np.linalg.cholesky(covariance)
    whitened = scipy.linalg.solve_triangular(factor, values - values.mean(), lower=True)
    prior = scipy.stats.gamma.logpdf(hyperparameters, 4, scale=GUESSES / 4).sum()
    return prior - whitened @ whitened / 2 - np.log(factor.diagonal()).sum()


@jax.enable_x64(True)
@threadpool_limits.wrap(limits=1)
@pytest.mark.slow
def test_the_standard_errors_and_the_posterior_match_numpy():
    data = [series[:36] for series in example.load_data()]
    model = example.GaussianProcess(*data)
    example.fit(model)
    errors, samples = example.standard_errors(model), example.sample(model, 600)
    mode = np.array([sv.constrained(model).dict_data()[path] for path in errors])

    def curvature(a, b):
        corners = [
            log_posterior(mode + i * a + j * b, *data) * i * j for i in (1, -1) for j in (1, -1)
        ]
        return -sum(corners) / (4 * a.sum() * b.sum())

    steps = np.diag(2e-3 * mode)
    covariance = np.linalg.inv([[curvature(a, b) for a in steps] for b in steps])
    np.testing.assert_allclose(list(errors.values()), np.sqrt(covariance.diagonal()), rtol=1e-2)

    # Importance sampling of the logarithms, from a wider distribution.
    wider = scipy.stats.multivariate_t(np.log(mode), covariance / np.outer(mode, mode), 5, seed=0)
    logs = wider.rvs(40_000)
    weights = [log_posterior(np.exp(x), *data) for x in logs] + logs.sum(1) - wider.logpdf(logs)
    weights = np.exp(weights - weights.max())
    mean = np.average(logs, 0, weights)
    deviation = np.sqrt(np.average((logs - mean) ** 2, 0, weights))
    drawn = np.log([samples[path] for path in errors])
    assert (abs(drawn.mean(1) - mean) < 0.25 * deviation).all()
    np.testing.assert_allclose(drawn.std(1), deviation, rtol=0.2)
