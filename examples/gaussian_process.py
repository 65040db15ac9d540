"""A Gaussian process for the CO2 record of Mauna Loa, with positive hyperparameters and priors.

    python examples/gaussian_process.py [--samples N] [--directory FOLDER]

It finds the most probable hyperparameters by L-BFGS, and saves and reloads the model. It then gives
their standard errors, samples them with NUTS, and draws their posterior and the forecast. The data
are Keeling and Whorf's, as statsmodels ships them.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import statsmodels.datasets.co2
from matplotlib.figure import Figure
from numpyro.infer import MCMC, NUTS, init_to_value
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

    def loss(self):
        """The negative logarithm of the posterior density, up to a constant."""
        return -self.log_likelihood() - sv.log_prior(self)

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
    sv.for_loop(lambda _: optimizer.minimize(model.loss), length=steps)


def standard_errors(model):
    """By path, from the curvature of the loss at its minimum."""
    # Without `constrained`, this would be the curvature along the raw values.
    hessian = sv.jit(sv.hessian(model.loss, wrt=sv.constrained(model)))()
    matrix = np.array([[hessian[row][column] for column in hessian] for row in hessian])
    return dict(zip(hessian, np.sqrt(np.diag(np.linalg.inv(matrix))), strict=True))


def sample(model, count):
    """Hyperparameters from the posterior, as `{path: samples}`. The model stays as it is."""

    def posterior():
        with sv.sample_priors(model):
            numpyro.factor("data", model.log_likelihood())

    start = init_to_value(values=sv.constrained(model).dict_data())
    chain = MCMC(NUTS(posterior, init_strategy=start), num_warmup=count, num_samples=count)
    chain.run(jax.random.key(0))
    return chain.get_samples()


def forecast(model, samples, times):
    """The mean and the standard deviation of a mixture over the samples."""

    def at_one(hyperparameters):
        with sv.temporarily(sv.constrained(model), hyperparameters):
            return model.predict(times)

    means, deviations = sv.for_loop(at_one, samples)
    return means.mean(0), jnp.sqrt(means.var(0) + (deviations**2).mean(0))


def draw_forecast(axes, times, values, grid, mean, deviation):
    low, high = mean - 2 * deviation, mean + 2 * deviation
    axes.fill_between(grid, low, high, alpha=0.25, lw=0, label="two deviations")
    axes.plot(grid, mean, linewidth=1, label="posterior mean")
    is_known = times < FORECAST_FROM
    axes.plot(times[is_known], values[is_known], "k.", markersize=3, label="fitted")
    axes.plot(times[~is_known], values[~is_known], ".", c="tab:red", markersize=3, label="held out")
    axes.set(xlabel="year", ylabel="CO$_2$ (ppm)", xlim=(grid[0], grid[-1]))
    axes.legend(frameon=False, loc="upper left")


def draw_posterior(figure, samples, modes, errors):
    *panels, spare = figure.subplots(2, 4).flat
    for axes, (path, error) in zip(panels, errors.items(), strict=True):
        axes.hist(samples[path], bins=20, density=True, alpha=0.4, label="samples")
        grid = np.linspace(max(0, modes[path] - 3 * error), modes[path] + 3 * error)
        density = jax.scipy.stats.norm.pdf(grid, modes[path], error)
        axes.plot(grid, density, "k", linewidth=1, label="mode and\nstandard error")
        axes.set(xlabel=path.removeprefix("kernels."), yticks=[])
    spare.axis("off")
    spare.legend(*panels[0].get_legend_handles_labels(), frameon=False, loc="center")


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

    modes, errors = sv.constrained(model).dict_data(), standard_errors(model)
    samples = sample(model, args.samples)
    for path, error in errors.items():
        low, high = np.quantile(samples[path], [0.05, 0.95])
        print(f"{path:24} {modes[path]:7.3f} +- {error:6.3f}   90% from {low:7.3f} to {high:7.3f}")

    figure = Figure(figsize=(8, 6.4), layout="constrained")
    above, below = figure.subfigures(2)
    grid = np.linspace(FIRST_YEAR, times[-1], 400)
    draw_forecast(above.subplots(), times, values, grid, *forecast(model, samples, grid))
    draw_posterior(below, samples, modes, errors)
    figure.savefig(args.directory / "fit.png")
    print(f"wrote {args.directory / 'fit.png'}")


if __name__ == "__main__":
    main()
