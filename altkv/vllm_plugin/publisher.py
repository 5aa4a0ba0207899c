"""When, within a step, a worker says that a stream's tokens are final."""

from collections.abc import Sequence

from altkv.core.validate import cdiv
from altkv.transfer.engine.rank import RankEndpoints
from altkv.vllm_plugin.caches import EngineCache
from altkv.vllm_plugin.compat.log import get_logger
from altkv.vllm_plugin.metadata import Publication

logger = get_logger(__name__)

LARGE_BANDS = 3
LAST_BAND_DIVISOR = 16  # the last band has this fraction of the layers, as it alone is waited for


def band_ends(layers: int) -> set[int]:
    """Return after how many of a rank's layers each band is published."""
    before_last = max(0, layers - max(1, layers // LAST_BAND_DIVISOR))
    size = max(1, cdiv(before_last, LARGE_BANDS))
    return {*range(size, before_last, size), before_last, layers} - {0}


class Publisher:
    """Carries out a step's publications. It runs on the thread that runs the model.

    A layer is published at the first of these points that is known to follow its last write:

    - by bands, after its attention op, which follows the write of all of the step's tokens;
    - after the forward pass, if vLLM did not report that op, as in a full CUDA graph;
    - at the start of the step after its request's last, if vLLM writes it after sampling.

    Args:
        splits_batches: Whether the engine has micro-batches. An attention op then follows the write
            of only some tokens, so no step goes by bands.
    """

    def __init__(
        self, endpoints: RankEndpoints, engine_cache: EngineCache, *, splits_batches: bool
    ) -> None:
        self._endpoints = endpoints
        self._engine_cache = engine_cache
        self._late_layers = engine_cache.late_layers
        self._layers = [name for name in engine_cache.layer_names if name not in self._late_layers]
        self._band_ends = set() if splits_batches else band_ends(len(self._layers))
        self._publications: Sequence[Publication] = ()  # of the step that is under way
        self._by_bands: list[Publication] = []  # those of them that go so
        self._unwritten: set[str] = set()  # layers, while a step goes by bands
        self._band: list[str] = []  # layers that are written and not yet published
        self._late: list[Publication] = []

    def start(self, publications: Sequence[Publication]) -> None:
        """Take in a step's publications, before its forward pass."""
        self._publish(self._late, self._late_layers)
        self._late = []
        self._publications = publications
        self._by_bands = [one for one in publications if one.by_bands and self._band_ends]
        self._unwritten = set(self._layers if self._by_bands else ())
        self._band = []

    def layer_done(self, name: str) -> None:
        """Note that a layer's attention op has been queued."""
        if name not in self._unwritten:
            return
        self._unwritten.remove(name)
        self._band.append(name)
        if len(self._layers) - len(self._unwritten) in self._band_ends:
            self._publish(self._by_bands, self._band)
            self._band = []

    def forward_done(self) -> None:
        """Publish what is left, now that the forward pass has been queued."""
        publications, self._publications = self._publications, ()
        if self._by_bands and not self._unwritten:
            logger.info_once("altkv streams a prompt's last step in %d bands", len(self._band_ends))
            publications_left = [one for one in publications if not one.by_bands]
        else:
            publications_left = list(publications)
        self._unwritten = set()
        self._publish(publications_left, self._layers)
        if self._late_layers:
            self._late += [one for one in publications if one.is_last]

    def _publish(self, publications: Sequence[Publication], layers: Sequence[str]) -> None:
        for publication in publications:
            tables = self._engine_cache.tables(publication.blocks)
            self._endpoints.publish(publication.ticket, tables, publication.stop, layers)
