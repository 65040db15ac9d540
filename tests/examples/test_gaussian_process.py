"""The Gaussian process, against scikit-learn's."""

import re

import jax
import numpy as np
import pytest
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ExpSineSquared, WhiteKernel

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
    rows = re.findall(r"([\d.]+) +90% from +([\d.]+) to +([\d.]+)", capsys.readouterr().out)
    assert len(rows) == 7
    assert all(float(low) < float(mode) < float(high) for mode, low, high in rows)
    assert (tmp_path / "fit.png").read_bytes().startswith(b"\x89PNG")
