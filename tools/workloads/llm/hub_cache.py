"""A step's cache in the form that transformers' models take. Import it only if that is there."""

from typing import Any

from torch import Tensor
from transformers import cache_utils
from transformers.cache_utils import Cache, CacheLayerMixin, DynamicCache, LinearAttentionLayer

from npucc.tools.workloads.llm.cache import CacheAccess

_KNOWN_LAYERS = (
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.LinearAttentionLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
    cache_utils.DynamicCompressedLayer,
    cache_utils.DummyLayer,
)


def own_layers(config: Any) -> list[Any]:
    """Give the empty layers that transformers would cache with, which say what each one keeps."""
    text = config.get_text_config(decoder=True)
    count = getattr(text, "num_hidden_layers", 0)
    return DynamicCache(config=config).layers or [cache_utils.DynamicLayer()] * count


def unknown_layer(config: Any) -> str | None:
    """Name a kind of layer whose state a step cannot keep."""
    kinds = (type(each) for each in own_layers(config))
    return next((kind.__name__ for kind in kinds if kind not in _KNOWN_LAYERS), None)


class _Keys(CacheLayerMixin):
    """The keys and values of a layer."""

    is_compileable = True

    def __init__(self, cache: CacheAccess, number: int, like: Any, is_chunked: bool) -> None:
        CacheLayerMixin.__init__(self)
        self._cache, self._number, self._is_chunked = cache, number, is_chunked
        self.sliding_window = getattr(like, "sliding_window", None)
        self.is_initialized, self.is_sliding = True, self.sliding_window is not None

    def lazy_initialization(self, *_: Any, **__: Any) -> None:
        """Do nothing, since the step owns the tensors."""

    def update(self, *new: Any, **_: Any) -> tuple[Tensor, Tensor]:
        keys, values = new[:2]
        self.keys, self.values = self._cache.update(self._number, keys, values, self.sliding_window)
        return self.keys, self.values

    def get_mask_sizes(self, query_length: int) -> tuple[int, Any]:
        sizes = query_length, self.sliding_window
        return self._cache.key_count(*sizes), self._cache.first_key(*sizes)

    def get_seq_length(self) -> Any:
        cache = self._cache
        if cache.position is None:
            return 0
        return cache.context - 1 if cache.is_ragged else cache.position

    def get_max_length(self) -> int:
        return self._cache.slots(self.sliding_window)

    def query_offset(self, new_tokens: int) -> Any:
        """Give the position at which the layer's mask shows just the live slots.

        One query sees a ring's slots in any order. Ragged sequences are told apart as padding is.
        """
        cache, slots = self._cache, self.get_max_length()
        if cache.position is None or slots == cache.context or new_tokens > 1:
            return self.get_seq_length()
        if cache.is_ragged:
            if self._is_chunked:
                raise NotImplementedError("chunked attention takes no --positions beyond a chunk")
            return slots - 1
        return cache.position % slots if self._is_chunked else cache.position.clamp(max=slots - 1)


class _Recurrent(LinearAttentionLayer):
    """The state of a recurrent layer or a short convolution, in the step's buffers."""

    def __init__(self, cache: CacheAccess, number: int, like: Any, _: bool) -> None:
        LinearAttentionLayer.__init__(self, like.number_of_states)
        self._cache, self._number = cache, number
        held = cache.layers[str(number)]._buffers if str(number) in cache.layers else {}
        for index in range(like.number_of_states):
            self.has_previous_state[index] = cache.position is not None
            self._take(index, held.get(f"conv_{index}"), held.get(f"recurrent_{index}"))

    def _take(self, index: int, conv: Tensor | None, recurrent: Tensor | None) -> None:
        if conv is not None:
            self.conv_states[index], self.conv_kernel_size[index] = conv, conv.shape[-1]
            self.is_conv_states_initialized[index] = True
            self.dtype, self.device = conv.dtype, conv.device  # type: ignore[assignment]
        if recurrent is not None:
            self.recurrent_states[index] = recurrent
            self.is_recurrent_states_initialized[index] = True

    def lazy_initialization(self, *, state_idx: int = 0, **given: Any) -> None:  # type: ignore[override]
        layer = self._cache.layer(self._number)
        if (conv := given.get("conv_states")) is not None:
            taps = given.get("conv_kernel_size") or conv.shape[-1]
            like = conv.new_empty(*conv.shape[:-1], taps)
            self._take(state_idx, layer.held(f"conv_{state_idx}", like), None)
        if (recurrent := given.get("recurrent_states")) is not None:
            self._take(state_idx, None, layer.held(f"recurrent_{state_idx}", recurrent))

    get_seq_length = _Keys.get_seq_length


class _Hybrid(_Recurrent, _Keys):  # type: ignore[misc, override]
    def __init__(self, *arguments: Any) -> None:
        _Keys.__init__(self, *arguments)
        _Recurrent.__init__(self, *arguments)

    get_max_length = _Keys.get_max_length


class _Indexed(_Keys, cache_utils.StaticCompressedLayer):
    """Keys and values, with the compressed keys by which an indexer picks among them."""

    is_compileable = True

    def __init__(self, *arguments: Any) -> None:
        _Keys.__init__(self, *arguments)
        self.compressed_states, self.record_past = {}, False
        held = {} if self._cache.position is None else self._cache.layer(self._number)._buffers
        tails = (name.partition("tail_") for name in held)
        self.compression_tails = {name: held[tail + name] for _, tail, name in tails if tail}

    def update_compressed_states(  # type: ignore[override]
        self, states: Tensor, counts: Tensor, new: int, group: int, name: str, tail: Any, *_: Any
    ) -> Tensor:
        layer, rows = self._cache.layer(self._number), -(-self._cache.context // group)
        if tail is not None:
            self.compression_tails[name] = layer.held(f"tail_{name}", tail)
        held = layer.held(
            f"compressed_{name}", states.new_empty(len(states), rows, states.shape[2])
        )
        self.compressed_states[name] = held
        super().update_compressed_states(states, counts, new, group, name, tail)
        return states if self._cache.position is None else held


class _Source(_Keys):
    """The keys and values of an encoder's output, which a prefill stores once."""

    def __init__(self, cache: CacheAccess, number: int) -> None:
        super().__init__(cache, number, None, False)
        if cache.position is not None:
            held = cache.layer(number)._buffers
            self.keys, self.values = held["source_keys"], held["source_values"]

    def update(self, *new: Any, **_: Any) -> tuple[Tensor, Tensor]:
        for name, each in zip(("source_keys", "source_values"), new, strict=False):
            self._cache.layer(self._number).held(name, each).copy_(each)
        return new[0], new[1]

    def get_seq_length(self) -> int:
        return 0 if self.keys is None else self.keys.shape[2]


class _StepCache(Cache):
    def __init__(self, layers: list[Any], new_tokens: int) -> None:
        super().__init__(layers=layers)
        self._new_tokens = new_tokens

    def get_query_offset(self, layer_idx: int = 0) -> Any:
        layers = (self.layers[layer_idx], *self.layers)
        keys = next((each for each in layers if isinstance(each, _Keys)), None)
        return keys.query_offset(self._new_tokens) if keys else self.get_seq_length(layer_idx)


def hub_cache(config: Any, cache: CacheAccess, new_tokens: int) -> Cache:
    text, layers = config.get_text_config(decoder=True), list[Any]()
    types = getattr(text, "layer_types", None)
    for number, like in enumerate(own_layers(config)):
        is_chunked = (
            types[number] == "chunked_attention"
            if types
            else not getattr(text, "sliding_window", None)
        )
        has_keys = isinstance(like, cache_utils.DynamicLayer)
        if isinstance(like, LinearAttentionLayer):
            layers.append((_Hybrid if has_keys else _Recurrent)(cache, number, like, is_chunked))
        else:
            kind = _Indexed if isinstance(like, cache_utils.DynamicCompressedLayer) else _Keys
            layers.append(kind(cache, number, like, is_chunked))
    own = _StepCache(layers, new_tokens)
    if not config.is_encoder_decoder:
        return own
    sources = Cache(layers=[_Source(cache, number) for number in range(len(layers))])
    return cache_utils.EncoderDecoderCache(own, sources)
