"""Deep Q-learning on CartPole, for several seeds and learning rates at once.

    python examples/dqn.py [--steps N] [--seeds N] [--picture FILE]

The environment, the replay buffer and the target network are all variables. So the whole training
is one compiled loop, and `vmap` runs a population of agents side by side.
"""

import argparse
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import statevar as sv

LEARNING_RATES = (1e-4, 1e-3, 1e-2)
BATCH, CAPACITY, DISCOUNT = 64, 20_000, 0.99
WARMUP, EXPLORING_STEPS, TARGET_PERIOD = 500, 5000, 200
LONGEST_EPISODE, STEPS_PER_POINT = 500, 100
#: The usual size of the position, the speed, the angle and the spin.
USUAL_STATE = np.array([1.0, 1.0, 0.1, 1.0], np.float32)


class CartPole(sv.Module):
    """The pole of Barto, Sutton and Anderson (1983). It starts again when an episode ends."""

    def __init__(self, rng):
        self.rng = rng
        self.state = sv.Variable(self.random_start())
        self.age = sv.Variable((), dtype=int)
        self.last_return = sv.Variable(0.0)

    def random_start(self):
        return self.rng.uniform((4,), minval=-0.05, maxval=0.05)

    def __call__(self, action):
        """Push left or right. Returns the state that follows, and whether the pole fell."""
        _, speed, angle, spin = self.state
        sin, cos = jnp.sin(angle), jnp.cos(angle)
        push = (jnp.where(action, 10.0, -10.0) + 0.05 * spin**2 * sin) / 1.1
        turn = (9.8 * sin - cos * push) / (0.5 * (4 / 3 - 0.1 * cos**2 / 1.1))
        following = self.state + 0.02 * jnp.stack(
            [speed, push - 0.05 * turn * cos / 1.1, spin, turn]
        )
        fell = (abs(following[0]) > 2.4) | (abs(following[2]) > np.radians(12))

        self.age += 1
        has_ended = fell | (self.age == LONGEST_EPISODE)
        self.last_return = jnp.where(has_ended, self.age.astype(float), self.last_return)
        self.age = jnp.where(has_ended, 0, self.age)
        self.state = jnp.where(has_ended, self.random_start(), following)
        return following, fell


class Network(sv.Module):
    def __init__(self, widths, rng):
        shapes = list(itertools.pairwise(widths))
        self.weights = [sv.TrainVar(rng.normal((n, m)) / n**0.5) for n, m in shapes]
        self.biases = [sv.TrainVar(m) for _, m in shapes]

    def __call__(self, state):
        x = state / USUAL_STATE
        for weight, bias in zip(self.weights[:-1], self.biases, strict=False):
            x = jax.nn.relu(x @ weight + bias)
        return x @ self.weights[-1] + self.biases[-1]


class ReplayBuffer(sv.Module):
    def __init__(self, **examples):
        self.columns = {
            name: sv.Variable((CAPACITY, *jnp.shape(example)), jnp.result_type(example))
            for name, example in examples.items()
        }
        self.count = sv.Variable((), dtype=int)

    def add(self, **row):
        for name, item in row.items():
            self.columns[name][self.count % CAPACITY] = item
        self.count += 1

    def sample(self, rng):
        rows = rng.randint((BATCH,), 0, jnp.minimum(self.count, CAPACITY))
        return {name: column[rows] for name, column in self.columns.items()}


class Agent(sv.Module):
    def __init__(self, seed, learning_rate):
        self.rng = sv.RandomState(seed)
        self.world = CartPole(self.rng)
        self.online = Network([4, 64, 64, 2], self.rng)
        self.target = sv.map_values(jnp.copy, self.online)
        self.buffer = ReplayBuffer(state=jnp.zeros(4), action=0, following=jnp.zeros(4), fell=False)
        rate = sv.Parameter(learning_rate, dtype=float)
        self.optimizer = sv.Optimizer(self.online, optax.adam, learning_rate=rate)

    def act(self, exploration):
        state = self.world.state.value
        explores = self.rng.bernoulli(exploration)
        action = jnp.where(explores, self.rng.randint((), 0, 2), self.online(state).argmax())
        following, fell = self.world(action)
        self.buffer.add(state=state, action=action, following=following, fell=fell)

    def loss(self, batch):
        """Double Q-learning: the online network picks the next action, and the target values it."""
        rows = jnp.arange(BATCH)
        best = self.online(batch["following"]).argmax(-1)
        future = jnp.where(batch["fell"], 0.0, self.target(batch["following"])[rows, best])
        predicted = self.online(batch["state"])[rows, batch["action"]]
        return optax.l2_loss(predicted, 1 + DISCOUNT * future).mean()

    def learn(self):
        self.optimizer.minimize(self.loss, self.buffer.sample(self.rng))

    def update_target(self):
        sv.variables(self.target).assign(sv.variables(self.online))

    def step(self, number):
        self.act(exploration=jnp.maximum(1 - number / EXPLORING_STEPS, 0.05))
        sv.cond(number >= WARMUP, self.learn, lambda: None)
        sv.cond(number % TARGET_PERIOD == 0, self.update_target, lambda: None)


def train(agent, steps):
    """The return of the latest episode, at every hundredth step."""
    record = {"return": agent.world.last_return}
    _, history = sv.for_loop(agent.step, jnp.arange(steps), record=record, every=STEPS_PER_POINT)
    return history["return"]


def train_population(seeds, learning_rates, steps):
    """The agents as one stacked module, and the returns of each."""
    population = sv.vmap(Agent)(seeds, learning_rates)
    return population, sv.jit(sv.vmap(lambda agent: train(agent, steps)))(population)


def greedy_return(agent):
    """The mean return over 5,000 steps with no exploration. The agent stays as it is."""
    world = CartPole(sv.RandomState(0))
    _, history = sv.for_loop(
        lambda _: world(agent.online(world.state).argmax()), length=5000, record=world.age
    )
    return len(history["value"]) / jnp.maximum((history["value"] == 0).sum(), 1)


def draw(path, learning_rates, returns):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.4), layout="constrained")
    axes = figure.subplots()
    steps = np.arange(1, returns.shape[1] + 1) * STEPS_PER_POINT
    for rate in np.unique(learning_rates):
        runs = returns[learning_rates == rate]
        (line,) = axes.plot(steps, runs.mean(0), label=f"{rate:.0e}")
        axes.fill_between(steps, runs.min(0), runs.max(0), color=line.get_color(), alpha=0.15, lw=0)
    axes.set(xlabel="step", ylabel="return (mean and range over seeds)", xlim=(0, steps[-1]))
    axes.legend(title="learning rate", frameon=False, loc="upper left")
    figure.savefig(path)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=30_000)
    parser.add_argument("--seeds", type=int, default=4, help="for each learning rate")
    parser.add_argument("--picture", default="dqn.png")
    args = parser.parse_args(argv)
    if args.steps < STEPS_PER_POINT or args.seeds < 1:
        parser.error(f"--steps must be at least {STEPS_PER_POINT}, and --seeds at least 1")

    seeds, rates = map(np.ravel, np.meshgrid(np.arange(args.seeds), LEARNING_RATES))
    population, returns = train_population(seeds, rates, args.steps)
    scores = sv.vmap(greedy_return)(population)
    for seed, rate, score in zip(seeds, rates, scores, strict=True):
        print(f"learning rate {rate:.0e}, seed {seed}: return {score:5.1f}")
    winner = int(scores.argmax())
    best = sv.map_values(lambda stacked: stacked[winner], population)
    print(f"the best agent, on its own: return {greedy_return(best):.1f}")
    draw(args.picture, rates, np.asarray(returns))
    print(f"wrote {args.picture}")


if __name__ == "__main__":
    main()
