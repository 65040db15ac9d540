import json
import shutil
import xml.etree.ElementTree as ET

import graphviz
import jax
import pytest

import statevar as sv
from examples import coba, rnn
from tests.reports.models import Linear, Net, ResNet18, UNet, spec

X = spec(2, 4)
needs_dot = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")


def laid_out(graph):
    """The nodes, the clusters and the edges, as Graphviz itself understands them."""
    data = json.loads(graph.pipe("json0"))
    objects = data["objects"]
    names = [item["label"].split("\\n")[0] for item in objects]
    edges = {(names[e["tail"]], names[e["head"]]): e for e in data.get("edges", ())}
    count = data["_subgraph_cnt"]
    return objects[count:], objects[:count], edges


def texts(graph):
    return [item.text for item in ET.fromstring(graph.pipe("svg")).iterfind(".//{*}text")]


def residual():
    def forward(m, x):
        return m.b(x + jax.nn.gelu(m.a(x)))

    return Net(forward, a=Linear(4, 4), b=Linear(4, 3))


@needs_dot
def test_the_dataflow_with_shapes_on_the_edges():
    nodes, _, edges = laid_out(sv.plot_network(residual(), X))
    assert {pair: edge["label"].strip() for pair, edge in edges.items()} == {
        ("input", "a (Linear)"): "2x4 float32",
        ("a (Linear)", "gelu"): "2x4 float32",
        ("input", "add"): "2x4 float32",
        ("gelu", "add"): "2x4 float32",
        ("add", "b (Linear)"): "2x4 float32",
        ("b (Linear)", "output"): "2x3 float32",
    }
    assert [node["shape"] for node in nodes] == ["oval", "box", "box", "box", "box", "oval"]
    assert nodes[4]["label"] == "b (Linear)\\n3 units"
    assert nodes[1]["fillcolor"] == nodes[4]["fillcolor"] != nodes[2]["fillcolor"]


@needs_dot
def test_resnet_18_renders(tmp_path):
    graph = sv.plot_network(sv.eval_shape(ResNet18), spec(1, 224, 224, 3), save_format="svg")
    file = graph.render(directory=tmp_path)
    assert file.endswith("plot.gv.svg")
    shown = [item.text for item in ET.parse(file).iterfind(".//{*}text")]
    assert {"7x7/2, 64", "3x3/2", "1x1/2, 512", "1000 units", "mean"} <= set(shown)
    assert (shown.count("relu"), shown.count("add"), shown.count("BasicBlock")) == (17, 8, 8)


@needs_dot
def test_clusters_and_depth():
    model, x = sv.eval_shape(UNet), spec(1, 8, 8, 3)
    _, clusters, _ = laid_out(sv.plot_network(model, x))
    assert [len(cluster["nodes"]) for cluster in clusters] == [4] * 5
    _, clusters, edges = laid_out(sv.plot_network(model, x, depth=1))
    assert not clusters
    assert {("down.0 (DoubleConv)", "concat"), ("resize", "concat")} <= edges.keys()


@needs_dot
def test_weights_on_request_and_layers_of_one_name():
    model = Net(lambda m, x: m.a(m.a(x)), a=Linear(4, 4))
    assert "a.w" not in sv.plot_network(model, X).source
    shown = texts(sv.plot_network(model, X, hide_weights=False))
    assert (shown.count("a (Linear)"), shown.count("a.w"), shown.count("4x4 float32")) == (2, 1, 1)


@needs_dot
def test_a_loop_has_a_dashed_edge_back():
    model = Net(lambda m, x: sv.fori_loop(0, 3, lambda i, h: m.a(h), x), a=Linear(4, 4))
    _, _, edges = laid_out(sv.plot_network(model, X))
    assert edges["a (Linear x3)", "a (Linear x3)"]["style"] == "dashed"


@needs_dot
def test_node_attrs_override_the_defaults():
    graph = sv.plot_network(residual(), X, node_attrs={"shape": "hexagon", "fontsize": 20})
    assert {(n["shape"], n["fontsize"]) for n in laid_out(graph)[0]} == {("hexagon", "20")}


@needs_dot
@pytest.mark.parametrize("name", ["<b>", 'a"]; x -> y; "\\', "\\N &amp; a:b", 'é\\"=1+1'])
def test_names_stay_text(name):
    block = Net(lambda m, x: m.a(x), a=Linear(4, 4))
    model = Net(lambda m, x: m.d[name](x), d={name: block})
    shown = texts(sv.plot_network(model, X, title=name, hide_weights=False))
    assert {f"d.{name}", f"d.{name}.a (Linear)", f"d.{name}.a.w"} <= set(shown)
    assert name in texts(sv.plot_network({name: block}))


@needs_dot
def test_without_inputs_it_draws_the_tree():
    _, _, edges = laid_out(sv.plot_network(residual()))
    assert set(edges) == {("Net", "a"), ("Net", "b")}


def test_only_rendering_needs_graphviz(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    graph = sv.plot_network(residual(), X, title="net")
    assert isinstance(graph, graphviz.Digraph)
    assert graph.source.startswith("digraph net {")
    for render in (lambda: graph.render(directory=tmp_path), graph.pipe):
        with pytest.raises(graphviz.ExecutableNotFound, match="apt install graphviz"):
            render()


def dashed(edges):
    found = {pair: e for pair, e in edges.items() if e.get("style") == "dashed"}
    return {pair: edge["label"].replace("\\n", " ").split() for pair, edge in found.items()}


@needs_dot
def test_the_spiking_network_is_three_boxes_with_its_state_on_dashed_edges():
    nodes, _, edges = laid_out(sv.plot_network(coba.Network(100), spec()))
    synapses = "synapses.0 (Synapses)", "synapses.1 (Synapses)"
    assert {n["label"].split("\\n")[0] for n in nodes} == {"input", *synapses, "Network", "output"}
    carried = dashed(edges)
    assert carried.keys() == {(box, box) for box in (*synapses, "Network")} | {
        ("Network", box) for box in synapses
    }
    assert sorted(carried["Network", synapses[0]]) == ["potential", "spikes", "step"]


class Neurons(sv.Module):
    def __init__(self):
        self.tau, self.spikes = sv.TrainVar((4,)), sv.Variable((2, 4))
        self.calls = sv.Variable(0.0)

    def __call__(self, current):
        self.calls += 1
        self.spikes = (jax.nn.sigmoid(self.tau.value) * self.spikes + current > 1).astype(float)
        return self.spikes.value


@needs_dot
def test_a_recurrent_edge_and_a_neuron_that_is_no_sigmoid():
    model = Net(
        lambda m, x: m.cells(x + m.back(m.cells.spikes)), cells=Neurons(), back=Linear(4, 4)
    )
    graph = sv.plot_network(model, X)
    cells = "cells (Neurons)"
    assert dashed(laid_out(graph)[2]) == {
        (cells, "back (Linear)"): ["spikes"],
        (cells, cells): ["spikes"],
    }
    assert "sigmoid" not in graph.source and "writes calls, spikes" in texts(graph)
    assert sv.summary(model, X).rows[0].carried == ("cells",)


@needs_dot
def test_a_recurrent_network_in_a_loop():
    nodes, _, edges = laid_out(sv.plot_network(rnn.Adder(4, sv.RandomState(0)), spec(5, 3, 2)))
    assert len(nodes) == 8
    assert dashed(edges)["tanh", "concat"] == ["hidden"]
