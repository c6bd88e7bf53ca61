"""The built-in models, as data, so that listing them does not import torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from npucc.tools.run.options import BUILD_OPTIONS

DEFAULT_OPTIONS = {"batch": 1, "seq": 128}


@dataclass(frozen=True)
class BuiltIn:
    """A model of our own. `builder` is called with `arguments` and the `options` it takes."""

    name: str
    description: str
    builder: str
    """`MODULE:FUNCTION` within this package; it returns a `seeding.Blueprint`."""
    options: tuple[str, ...] = ("batch",)
    arguments: Mapping[str, object] = field(default_factory=dict)


def _resnet(name: str, title: str, **arguments: object) -> BuiltIn:
    return BuiltIn(name, f"{title} on 224×224 images", "resnet:resnet", arguments=arguments)


def _on_graphs(name: str, title: str) -> BuiltIn:
    description = f"{title} on graphs of 24 nodes and 50 edges"
    return BuiltIn(name, description, "message_passing:message_passing", arguments={"model": name})


GEMM = BuiltIn("gemm:MxKxN", "The product of two row-major inputs, M×K and K×N", "gemm:gemm", ())

BUILT_INS = {
    model.name: model
    for model in (
        _resnet("resnet18", "ResNet-18", depths=(2, 2, 2, 2), bottleneck=False),
        _resnet("resnet50", "ResNet-50", depths=(3, 4, 6, 3)),
        _resnet("resnet101", "ResNet-101", depths=(3, 4, 23, 3)),
        _resnet("resnext50_32x4d", "ResNeXt-50", depths=(3, 4, 6, 3), groups=32, group_width=4),
        _resnet("resnext101_32x8d", "ResNeXt-101", depths=(3, 4, 23, 3), groups=32, group_width=8),
        BuiltIn(
            "bert-base",
            "BERT-base: embeddings, 12 layers and the pooler, on token ids",
            "transformer:bert",
            ("batch", "seq"),
        ),
        BuiltIn("vit-base", "ViT-B/16 on 224×224 images", "transformer:vit"),
        _on_graphs("graph_isomorphism", "GIN with edge features"),
        _on_graphs("interaction_network", "An interaction network"),
        _on_graphs("graph_network", "A graph network with a global vector"),
        GEMM,
    )
}


def _decoder(name: str, title: str, **shape: object) -> BuiltIn:
    description = f"The shape of {title}, without weights"
    return BuiltIn(name, description, "", BUILD_OPTIONS, {"kv_heads": 8, **shape})


_WIDTH_4096 = {"layers": 32, "width": 4096, "hidden": 14336, "heads": 32}
_WIDTH_8192 = {"layers": 80, "width": 8192, "hidden": 28672, "heads": 64}
_WIDTH_16384 = {"layers": 126, "width": 16384, "hidden": 53248, "heads": 128}
_LLAMA3 = {"vocabulary": 128_256, "rope_base": 5e5}
_MIXTRAL = {"vocabulary": 32_000, "rope_base": 1e6, "experts": 8, "experts_per_token": 2}

# Their arguments are those of `llm.decoder.Shape`.
LANGUAGE_MODELS = {
    model.name: model
    for model in (
        _decoder("llama3-8b", "Llama 3 8B", **_WIDTH_4096, **_LLAMA3),
        _decoder("llama3-70b", "Llama 3 70B", **_WIDTH_8192, **_LLAMA3),
        _decoder("llama3-405b", "Llama 3.1 405B", **_WIDTH_16384, **_LLAMA3),
        _decoder("mixtral-8x7b", "Mixtral 8x7B", **_WIDTH_4096, **_MIXTRAL),
    )
}
