"""How a rank describes itself to its peers, and that description's way into and out of messages."""

from dataclasses import dataclass, replace
from typing import Self

import msgspec

from altkv.core.groups import Section, Sections, check_sections
from altkv.core.identity import Identity
from altkv.core.opaque import OpaquePages
from altkv.core.spec import CacheSpec
from altkv.errors import AltKVError
from altkv.transfer.protocol.framing import malformed
from altkv.transfer.protocol.layer_names import under_own_names
from altkv.transfer.protocol.messages import (
    FEATURES,
    IDENTITY,
    Hello,
    OpaqueRecord,
    RankRecord,
    SectionRecord,
    SpecRecord,
    StagingInfo,
    Welcome,
)

SCALE_DTYPE = "<f4"


@dataclass(frozen=True)
class RankInfo:
    """One rank: what it holds, and which features of the protocol it has.

    Attributes:
        sections: Those of its whole engine, or at least those of its own pipeline stage.
        scales: For each section, `[part, layer, head]` in `SCALE_DTYPE`, or nothing if it has none.
        checksum: Whether it asks for chunks to be checksummed.
        features: For a peer, only those that this release has too.
    """

    model: Identity
    sections: Sections
    rank: int
    scales: tuple[bytes, ...]
    staging_bytes: int
    checksum: bool
    features: frozenset[str] = FEATURES

    def __post_init__(self) -> None:
        check_sections(self.sections)
        self.spec.check_rank(self.rank)
        if len(self.scales) != len(self.sections):
            raise AltKVError("there must be one entry of scales for each section")

    @property
    def spec(self) -> CacheSpec:
        """For what all sections have in common: the engine's ranks."""
        return self.sections[0].spec

    def with_scales(self, scales: tuple[bytes, ...]) -> Self:
        return replace(self, scales=scales)

    def hello(self, staging: StagingInfo) -> Hello:
        """Return a receiver's greeting."""
        features = tuple(sorted(self.features))
        return Hello(self._record(), staging, features, self._facts(self.features))

    def welcome(
        self, receiver: "RankInfo", lease_seconds: float, instance: str, *, to_host: bool = False
    ) -> Welcome:
        """Return a sender's answer to `receiver`, with nothing that it would not understand."""
        common = self.features & receiver.features
        features = tuple(sorted(common))
        facts = self._facts(common)
        return Welcome(self._record(), lease_seconds, instance, features, facts, to_host)

    def peer_from(self, message: Hello | Welcome) -> "RankInfo":
        """Return the peer that greeted this rank, with the features that the two have in common.

        Raises:
            AltKVError: The message describes no possible rank.
        """
        record = message.side
        features = self.features.intersection(message.features)
        try:
            sections = tuple(_read_section(section) for section in record.sections)
            return RankInfo(
                model=Identity(record.model, message.facts if IDENTITY in features else {}),
                sections=under_own_names(sections, self.sections),
                rank=record.rank,
                scales=record.scales,
                staging_bytes=record.staging_bytes,
                checksum=record.checksum,
                features=features,
            )
        except AltKVError as error:
            raise malformed(error) from None

    def _facts(self, features: frozenset[str]) -> dict[str, str]:
        return dict(self.model.facts) if IDENTITY in features else {}

    def _record(self) -> RankRecord:
        return RankRecord(
            model=self.model.name,
            sections=tuple(_section_record(section) for section in self.sections),
            rank=self.rank,
            scales=self.scales,
            staging_bytes=self.staging_bytes,
            checksum=self.checksum,
        )


def _section_record(section: Section) -> SectionRecord:
    fields = {name: getattr(section.spec, name) for name in SpecRecord.__struct_fields__}
    pages = section.spec.opaque
    if pages:
        fields["opaque"] = OpaqueRecord(pages.tokens, dict(pages.facts), pages.prefix_cached)
    return SectionRecord(SpecRecord(**fields), section.group, section.state)


def _read_section(record: SectionRecord) -> Section:
    fields = msgspec.structs.asdict(record.spec)
    if record.spec.opaque:
        fields["opaque"] = OpaquePages(**msgspec.structs.asdict(record.spec.opaque))
    return Section(CacheSpec(**fields), record.group, state=record.state)
