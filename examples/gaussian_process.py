"""A Gaussian process for the CO2 record of Mauna Loa, with positive hyperparameters and priors.

    python examples/gaussian_process.py [--samples N] [--directory FOLDER]

It finds the most probable hyperparameters by L-BFGS, samples them with NUTS, saves and reloads the
model, and draws its forecast. The data are Keeling and Whorf's, as statsmodels ships them.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
import statsmodels.datasets.co2
from numpyro.infer import MCMC, NUTS
from threadpoolctl import threadpool_limits

import statevar as sv

FIRST_YEAR, FORECAST_FROM = 1990, 1998


def hyperparameter(guess, has_prior):
    """Positive, and by its prior within a factor of three or so of the guess."""
    prior = dist.Gamma(4.0, 4.0 / guess) if has_prior else None
    return sv.TrainVar(guess, transform=sv.positive(), prior=prior)


class Smooth(sv.Module):
    """The squared exponential kernel."""

    def __init__(self, scale, length, has_priors):
        self.scale = hyperparameter(scale, has_priors)
        self.length = hyperparameter(length, has_priors)

    def __call__(self, distance):
        return self.scale**2 * jnp.exp(-0.5 * (distance / self.length) ** 2)


class Yearly(Smooth):
    """The same on a circle, so that it repeats each year."""

    def __call__(self, distance):
        return super().__call__(2 * jnp.sin(jnp.pi * distance))


class GaussianProcess(sv.Module):
    def __init__(self, times, values, has_priors=True):
        self.times, self.values = sv.Parameter(times), sv.Parameter(values)
        self.offset = float(np.mean(values))
        self.kernels = {
            "trend": Smooth(30.0, 30.0, has_priors),
            "seasons": Yearly(3.0, 1.5, has_priors),
            "weather": Smooth(0.5, 0.7, has_priors),
        }
        self.noise = hyperparameter(0.3, has_priors)

    def covariance(self, a, b):
        return sum(kernel(a[:, None] - b[None, :]) for kernel in self.kernels.values())

    def cholesky(self):
        noise = self.noise**2 * jnp.eye(len(self.times))
        return jnp.linalg.cholesky(self.covariance(self.times, self.times) + noise)

    def log_likelihood(self):
        """The marginal likelihood of the data."""
        marginal = dist.MultivariateNormal(self.offset, scale_tril=self.cholesky())
        return marginal.log_prob(self.values.value)

    def predict(self, times):
        """The mean and the standard deviation of a new measurement at each time."""
        cross = self.covariance(self.times, times)
        weights = jax.scipy.linalg.cho_solve((self.cholesky(), True), cross)
        variance = jnp.diag(self.covariance(times, times)) - (cross * weights).sum(0)
        mean = self.offset + (self.values - self.offset) @ weights
        return mean, jnp.sqrt(variance + self.noise**2)


def load_data():
    """The time in years and the concentration in ppm, for each month."""
    monthly = statsmodels.datasets.co2.load().data["co2"].resample("MS").mean().dropna()
    times = (monthly.index.year + (monthly.index.month - 0.5) / 12).to_numpy()
    return times[times > FIRST_YEAR], monthly.to_numpy()[times > FIRST_YEAR]


def fit(model, steps=60):
    optimizer = sv.Optimizer(model, optax.lbfgs())

    def loss():
        return -model.log_likelihood() - sv.log_prior(model)

    sv.for_loop(lambda _: optimizer.minimize(loss), length=steps)


def sample(model, count):
    """Raw hyperparameters from the posterior, as `{path: samples}`. The model stays as it is."""

    def potential():
        # The sampler moves the raw values, so their density needs the Jacobian.
        return -model.log_likelihood() - sv.log_prior(model, jacobian=True)

    of_raw_values, start = sv.as_function(potential, model)
    chain = MCMC(NUTS(potential_fn=of_raw_values), num_warmup=count, num_samples=count)
    chain.run(jax.random.key(0), init_params=start)
    return chain.get_samples()


def at_each_sample(model, samples, function):
    def at_one(raw_values):
        with sv.temporarily(model, raw_values):
            return function()

    return sv.for_loop(at_one, samples)


def draw(path, times, values, grid, means, deviations):
    from matplotlib.figure import Figure

    # The forecast is a mixture over the samples.
    mean, spread = means.mean(0), 2 * np.sqrt(means.var(0) + (deviations**2).mean(0))
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.fill_between(grid, mean - spread, mean + spread, alpha=0.25, lw=0, label="two deviations")
    axes.plot(grid, mean, linewidth=1, label="posterior mean")
    is_known = times < FORECAST_FROM
    axes.plot(times[is_known], values[is_known], "k.", markersize=3, label="fitted")
    axes.plot(times[~is_known], values[~is_known], ".", c="tab:red", markersize=3, label="held out")
    axes.set(xlabel="year", ylabel="CO$_2$ (ppm)", xlim=(grid[0], grid[-1]))
    axes.legend(frameon=False, loc="upper left")
    figure.savefig(path)


@jax.enable_x64(True)
@threadpool_limits.wrap(limits=1)  # for matrices this small, LAPACK's threads only get in the way
def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--samples", type=int, default=300)
    parser.add_argument("--directory", type=Path, default="runs/gaussian_process")
    args = parser.parse_args(argv)
    if args.samples < 1:
        parser.error("--samples must be at least 1")

    times, values = load_data()
    model = GaussianProcess(times[times < FORECAST_FROM], values[times < FORECAST_FROM])
    fit(model)
    print(f"log marginal likelihood: {model.log_likelihood():.3f}")
    sv.save_model(args.directory / "model", model, format="yaml", overwrite=True)
    model = sv.load_model(args.directory / "model", allow=["numpyro"])

    samples = sample(model, args.samples)
    hyperparameters = sv.variables(model, sv.TrainVar)
    drawn = at_each_sample(
        model, samples, lambda: {path: v.value for path, v in hyperparameters.items()}
    )
    for path, variable in hyperparameters.items():
        low, high = np.quantile(drawn[path], [0.05, 0.95])
        print(f"{path:24} {variable:7.3f}   90% from {low:7.3f} to {high:7.3f}")

    grid = np.linspace(FIRST_YEAR, times[-1], 400)
    forecasts = at_each_sample(model, samples, lambda: model.predict(grid))
    draw(args.directory / "fit.png", times, values, grid, *map(np.asarray, forecasts))
    print(f"wrote {args.directory / 'fit.png'}")


if __name__ == "__main__":
    main()
