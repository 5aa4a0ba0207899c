"""When, within a step, a worker says that a stream's tokens are final."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from altkv.transfer.engine.rank import RankEndpoints
from altkv.vllm_plugin.caches import EngineCache
from altkv.vllm_plugin.compat.log import get_logger
from altkv.vllm_plugin.metadata import Publication

logger = get_logger(__name__)

LAST_BAND_DIVISOR = 16  # the last band has this fraction of the layers, as it alone is waited for


def band_ends(layers: int, layer_bytes: int, chunk_bytes: int) -> list[int]:
    """Return after how many of a rank's layers each band is published.

    While a band moves, the transfer thread shares the GIL with the thread that launches the forward
    pass. On an H100 that costs more than it saves for a step that fits in one chunk, and for any
    step in more than three bands.

    Args:
        layer_bytes: What the step gives of each layer.
        chunk_bytes: The size of a full chunk.
    """
    if layers * layer_bytes <= chunk_bytes:
        return [layers]
    before_last = layers - max(1, layers // LAST_BAND_DIVISOR)
    return sorted({layers // 2, before_last, layers} - {0})


class _Band(NamedTuple):
    publication: Publication
    start: int  # among the layers, in the order in which they are written
    precedes_last: bool


class Publisher:
    """Carries out a step's publications. It runs on the thread that runs the model.

    A layer is published at the first of these points that is known to follow its last write:

    - in a prompt's last step, by bands, after the attention op that follows the step's write;
    - after the forward pass, if vLLM did not report that op, as in a full CUDA graph;
    - at the start of the step after its request's last, if vLLM writes it after sampling.

    A stream's end is announced when only its last band is left.

    Args:
        chunk_bytes: The size of a full chunk.
        splits_batches: Whether the engine has micro-batches. An attention op then follows the write
            of only some tokens, so no step goes by bands.
    """

    def __init__(
        self,
        endpoints: RankEndpoints,
        engine_cache: EngineCache,
        *,
        chunk_bytes: int,
        splits_batches: bool,
    ) -> None:
        self._endpoints = endpoints
        self._engine_cache = engine_cache
        self._chunk_bytes = chunk_bytes
        self._late_layers = engine_cache.late_layers
        self._layers = [name for name in engine_cache.layer_names if name not in self._late_layers]
        self._has_bands = bool(self._layers) and not splits_batches
        self._layer_bytes = _mean_layer_bytes(engine_cache) if self._has_bands else 0
        self._publications: Sequence[Publication] = ()  # of the step that is under way
        self._unwritten: set[str] = set()  # layers, while a step goes by bands
        self._written: list[str] = []
        self._bands: dict[int, list[_Band]] = {}  # by how many written layers complete them
        self._late: list[Publication] = []

    def start(self, publications: Sequence[Publication]) -> None:
        """Take in a step's publications, before its forward pass."""
        for publication in self._late:
            self._publish(publication, self._late_layers)
        self._late = []
        self._publications = publications
        self._bands = {}
        for publication in publications:
            if publication.is_last:
                self._plan_last_step(publication)
        self._unwritten = set(self._layers if self._bands else ())
        self._written = []

    def layer_done(self, name: str) -> None:
        """Note that a layer's attention op has been queued."""
        if name not in self._unwritten:
            return
        self._unwritten.remove(name)
        self._written.append(name)
        for publication, start, precedes_last in self._bands.get(len(self._written), ()):
            self._publish(publication, self._written[start:])
            if precedes_last:
                self._endpoints.announce_end(publication.ticket)

    def forward_done(self) -> None:
        """Publish what is left, now that the forward pass has been queued."""
        publications, self._publications = self._publications, ()
        went_by_bands = bool(self._bands) and not self._unwritten
        if went_by_bands and len(self._bands) > 1:
            logger.info_once("altkv streams a prompt's last step in bands of layers")
        self._bands = {}
        self._unwritten = set()
        for publication in publications:
            if not (publication.is_last and went_by_bands):
                self._publish(publication, self._layers)
            if publication.is_last and self._late_layers:
                self._late.append(publication)

    def _plan_last_step(self, publication: Publication) -> None:
        ends = []
        if self._has_bands:
            layer_bytes = self._layer_bytes * (publication.stop - publication.start)
            ends = band_ends(len(self._layers), layer_bytes, self._chunk_bytes)
        for start, end in itertools.pairwise([0, *ends]):
            band = _Band(publication, start, precedes_last=end in ends[-2:-1])
            self._bands.setdefault(end, []).append(band)
        if len(ends) <= 1:
            self._endpoints.announce_end(publication.ticket)

    def _publish(self, publication: Publication, layers: Sequence[str]) -> None:
        tables = self._engine_cache.tables(publication.blocks)
        self._endpoints.publish(publication.ticket, tables, publication.stop, layers)


def _mean_layer_bytes(engine_cache: EngineCache) -> int:
    """Return what a token takes of one of the layers that this rank keeps by tokens."""
    cache = engine_cache.cache
    specs = [section.spec for section in cache.sections if section.retention.counts_tokens]
    shards = [spec.holding(cache.rank) for spec in specs]
    nbytes = sum(spec.token_bytes(shard) for spec, shard in zip(specs, shards, strict=True))
    return max(1, nbytes // sum(len(shard.layers) for shard in shards))
