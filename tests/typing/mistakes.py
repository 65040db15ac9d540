"""Mistakes that mypy and pyright must catch. Both report an ignore comment that hides nothing."""

import jax

import statevar as sv
from tests.typing.valid import Net, double, loss


def misspelt(net: Net, x: jax.Array) -> None:
    print(net.w.vaule)  # type: ignore
    print(net.hidden)  # type: ignore
    net.rng.nromal((3,))  # type: ignore
    net.rng.normal(size=(3,))  # type: ignore
    net.w.sum(axes=0)  # type: ignore
    sv.grad(loss, wtr=net)  # type: ignore
    sv.hessian(has_axu=True)  # type: ignore
    sv.jit(loss, static_argnmus=1)  # type: ignore
    sv.vmap(loss, in_axis=0)  # type: ignore
    sv.remat(loss, polcy=None)  # type: ignore
    sv.shard_map(loss, out_spec=None)  # type: ignore
    sv.export(net, net, platform="cpu")  # type: ignore
    sv.OrbaxItem(net, strcit=False)  # type: ignore
    sv.scan(lambda carry, row: (carry, row), 0.0, x, lenght=2)  # type: ignore
    net.scaled(count=2)  # type: ignore


def of_the_wrong_type(net: Net, x: jax.Array) -> None:
    sv.save("net", 42)  # type: ignore
    sv.grad(loss, wrt=net.w.value)  # type: ignore
    sv.freeze(net.w.T)  # type: ignore
    sv.grad(loss)(x, net)  # type: ignore
    net.first("text")  # type: ignore
    double()  # type: ignore
