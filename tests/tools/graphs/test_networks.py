"""The three networks on the simulated chip, against eager PyTorch on each graph by itself."""

import copy
import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import npucc
from mpnn.training import Training
from npucc.tools.run.options import Options
from npucc.tools.workloads.graphs.networks import build_network
from npucc.tools.workloads.graphs.packing import EMPTY, Packs, Size
from npucc.tools.workloads.graphs.settings import CHOICES, Architecture
from npucc.tools.workloads.models.resolve import load_model
from tests.support import TINY, chip
from tests.tools.graphs.data import SIZES, graphs_of

GIN, INTERACTION, GRAPH = MODELS = CHOICES["model"]
SMALL = Architecture(
    n_latent=6,
    n_hidden=10,
    n_embedding_channels=4,
    n_graph_layers=2,
    node_feature_sizes=(4, 3),
    edge_feature_sizes=(3,),
)
LAYOUTS = {"padded": (SIZES * 5, Size(12, 16, 4)), "full": ([(4, 7)] * 40, Size(8, 14, 2))}


def network_of(size, model, **changes):
    torch.manual_seed(0)
    return build_network(replace(SMALL, model=model, **changes), size.graphs)


def tensors(arrays):
    return tuple(map(torch.from_numpy, arrays))


def alone(network, graphs, number):
    """One graph's probability, with no pack around it."""
    nodes, edges = (
        np.arange(counts[number]) + counts[:number].sum()
        for counts in (graphs.node_counts, graphs.edge_counts)
    )
    inputs = [graphs.nodes[nodes], graphs.edges[edges], graphs.receivers[edges]]
    inputs += [graphs.senders[edges], nodes * 0, edges * 0]
    return network(*tensors(each[None] for each in inputs))[0, 0, 0]


@pytest.mark.parametrize(
    ("model", "changes", "count"),
    [
        (GIN, {}, 1_725_106),
        (INTERACTION, {}, 7_548_401),
        (GRAPH, {}, 12_958_901),
        (INTERACTION, {"n_hidden": 128, "n_latent": 128, "mlp_norm": "none"}, 703_245),
        (
            GRAPH,
            {"n_hidden": 128, "n_latent": 128, "mlp_norm": "none", "n_graph_layers": 1},
            341_005,
        ),
    ],
)
def test_parameter_counts(model, changes, count):
    with torch.device("meta"):
        network = build_network(Architecture(model, **changes), 1)
    built = network if changes else load_model(model, weights=False).module
    assert sum(parameter.numel() for parameter in built.parameters()) == count


@pytest.mark.parametrize("model", MODELS)
def test_the_networks_follow_their_definitions(model, tmp_path):
    """Edge by edge and node by node."""
    graphs, net = graphs_of(tmp_path), network_of(Size(0, 0, 1), model)
    ends, features = list(zip(graphs.senders[:8], graphs.receivers[:8], strict=True)), graphs.edges
    table = net.node_embedding.weight
    h = [table[first] + table[4 + second] for first, second in graphs.nodes[:5]]

    def into(node, rows):
        return sum((x for x, (_, r) in zip(rows, ends, strict=True) if r == node), 0 * rows[0])

    if model == GIN:
        for layer in net.layers:
            layer.eps.data.fill_(0.3)
            bonds = layer.edge_embedding.weight[features[:8, 0]]
            messages = [h[s] + bond for (s, _), bond in zip(ends, bonds, strict=True)]
            h = [layer.mlp(1.3 * h[v] + into(v, messages)).relu() for v in range(5)]
        logit = net.decoder(sum(h) / 5)
    else:
        h, u = list(map(net.node_encoder, h)), net.first_globals
        e = net.edge_encoder(net.edge_embedding.weight[features[:8, 0]])
        for layer in net.layers:
            own = [u] * (model == GRAPH)
            joined = (torch.cat([e[k], h[s], h[r], *own]) for k, (s, r) in enumerate(ends))
            new_e = torch.stack(list(map(layer.edge_mlp, joined)))
            new_h = [layer.node_mlp(torch.cat([h[v], into(v, new_e), *own])) for v in range(5)]
            u = u + layer.global_mlp(torch.cat([sum(new_h), sum(new_e), u])) if own else u
            e, h = e + new_e, list(map(torch.add, h, new_h))
        logit = net.decoder(torch.cat([sum(h), u]))
    torch.testing.assert_close(alone(net, graphs, 0), logit.sigmoid()[0])


def case(*values, is_quick=False):
    return pytest.param(*values, marks=[] if is_quick else [pytest.mark.long])


@pytest.mark.parametrize(
    ("model", "layout", "replicas"),
    [
        case(model, layout, replicas, is_quick=(model, layout, replicas) == (GIN, "padded", 4))
        for model in MODELS
        for layout in LAYOUTS
        for replicas in (1, 4)
    ],
)
def test_gradients_and_five_steps_match_pytorch(model, layout, replicas, tmp_path):
    sizes, size = LAYOUTS[layout]
    graphs, network = graphs_of(tmp_path, sizes), network_of(size, model)
    packs, eager = Packs.of(graphs, size), copy.deepcopy(network)
    assert packs.has_padding == (layout == "padded")
    # Adam divides a gradient by its size, so one that is zero but for rounding needs a larger eps.
    settings = {"lr": 0.01, "eps": 1e-3}
    optimizer = torch.optim.Adam(eager.parameters(), **settings)
    options = Options(batch=4 // replicas, train=True, optimizer="adam", chips=replicas, **settings)
    training = Training(network, model, packs, chip(overrides={"cores": 2}), options)
    for step in range(5):
        numbers = packs.plan[np.arange(4 * step, 4 * step + 4) % len(packs)]
        numbers = numbers[numbers != EMPTY]
        probabilities = torch.stack([alone(eager, graphs, number) for number in numbers])
        labels = torch.from_numpy(graphs.labels[numbers]).float()
        loss = torch.nn.functional.binary_cross_entropy(probabilities, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        arrays = training.arrays_of(packs.batch(4 * step, 4, wraps=True))
        losses = training.program.execute(arrays).outputs[0]
        assert losses.mean() == pytest.approx(loss.item(), rel=1e-5)
        state = training.program.read_state()
        for name, parameter in eager.named_parameters():
            torch.testing.assert_close(state[name], parameter.detach())
            if step == 0:  # Adam's first moment is then a tenth of the gradient
                torch.testing.assert_close(10 * state[f"optimizer.exp_avg.{name}"], parameter.grad)


VARIANTS = [
    (GIN, {"use_edges": False, "mlp_norm": "layer_output", "n_mlp_layers": 3}),
    (INTERACTION, {"rn_multiplier": "softplus", "decoder_mode": "node", "mlp_norm": "none"}),
    (GRAPH, {"rn_multiplier": "softplus", "decoder_mode": "global"}),
]


@pytest.mark.parametrize(
    ("model", "changes", "layout", "way", "overrides"),
    [
        case(INTERACTION, {}, "padded", "one-hot", TINY, is_quick=True),
        *(case(model, changes, "padded", "auto", {}) for model, changes in VARIANTS),
        *(
            case(model, {}, layout, way, overrides)
            for model in MODELS
            for layout in LAYOUTS
            for way, overrides in (("dma", {}), ("dma", TINY), ("one-hot", {}))
        ),
    ],
)
def test_one_binary_gives_each_graph_its_own_output(
    model, changes, layout, way, overrides, tmp_path
):
    sizes, size = LAYOUTS[layout]
    graphs, network = graphs_of(tmp_path, sizes[:16]), network_of(size, model, **changes).eval()
    packs = Packs.of(graphs, size)
    example = tensors(packs.batch(0, 2).inputs)
    program = npucc.compile(network, example, "edge", overrides, gather_scatter=way)
    for first in range(0, len(packs), 2):
        outputs = program.run(*tensors(packs.batch(first, 2).inputs))
        for place, number in np.ndenumerate(packs.plan[first : first + 2]):
            if number != EMPTY:
                torch.testing.assert_close(outputs[*place, 0], alone(network, graphs, number))
    for position, bad in ((0, 4), (2, size.nodes), (3, -1), (4, size.graphs)):
        inputs = [tensor.clone() for tensor in example]
        inputs[position].view(-1)[0] = bad
        with pytest.raises(npucc.Error, match=r"index -?\d+ is outside"):
            program.run(*inputs)


@pytest.mark.long
@pytest.mark.parametrize(
    ("model", "macs"), [(GIN, 40_320_300), (INTERACTION, 263_280_600), (GRAPH, 333_480_600)]
)
def test_the_built_in_models_at_full_size(model, macs, cli):
    for options in (["--gather-scatter", "dma"], ["--gather-scatter", "one-hot"], ["--train"]):
        result = cli("run", model, "--batch", 2, "--json", "-", *options)
        report = json.loads(result.out)
        assert report["check"]["passed"]
        assert report["macs"] == 2 * macs * (3 if "--train" in options else 1)
