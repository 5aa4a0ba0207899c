"""One connection's bytes: framing, and the exchange that admits the peer. It does no I/O."""

import secrets
from collections.abc import Iterator

from altkv.transfer.control.auth import Admission
from altkv.transfer.protocol.framing import frame, take_message
from altkv.transfer.protocol.limits import MAX_MESSAGE_BYTES, MAX_STRANGER_BYTES
from altkv.transfer.protocol.links import Address
from altkv.transfer.protocol.messages import (
    Answer,
    Challenge,
    Knock,
    Message,
    Refused,
    unexpected,
)


class Connection:
    """Until the peer is admitted, nothing but a refusal passes in either direction.

    Args:
        listener: The sender's address.
        accepted: Whether this is the sender's end.

    Attributes:
        outgoing: What is ready for the socket. The caller removes what it has sent.
    """

    def __init__(self, admission: Admission, listener: Address, *, accepted: bool) -> None:
        self.accepted = accepted
        self.admitted = False
        self.outgoing = bytearray()
        self._admission = admission
        self._incoming = bytearray()
        self._withheld = bytearray()  # messages that wait for the peer to be admitted
        # The proofs cover the sender's address, so a stranger cannot relay them from a real one.
        self._facts: list[object] = [str(listener)]
        self._nonce = secrets.token_bytes(16)
        if not accepted:
            self.outgoing += frame(Knock(self._nonce))

    @property
    def unsent(self) -> int:
        return len(self.outgoing) + len(self._withheld)

    def send(self, message: Message) -> None:
        passes = self.admitted or isinstance(message, Refused)
        (self.outgoing if passes else self._withheld).extend(frame(message))

    def receive(self, data: bytes) -> Iterator[Message]:
        """Take in bytes, and yield the messages that they complete.

        Raises:
            AltKVError: The peer is not admitted, or has sent what is not a message.
        """
        self._incoming += data
        while message := take_message(
            self._incoming, MAX_MESSAGE_BYTES if self.admitted else MAX_STRANGER_BYTES
        ):
            if self.admitted:
                yield message
            else:
                self._admit(message)

    def _admit(self, message: Message) -> None:
        admission, facts = self._admission, self._facts
        match message:
            case Knock(nonce) if self.accepted and len(facts) == 1:
                facts += nonce, self._nonce
                self.outgoing += frame(Challenge(self._nonce, admission.prove("sender", *facts)))
            case Challenge(nonce, proof) if not self.accepted:
                facts += self._nonce, nonce
                admission.verify("it", proof, "sender", *facts)
                self.outgoing += frame(Answer(admission.prove("receiver", *facts))) + self._withheld
                self._withheld.clear()
                self.admitted = True
            case Answer(proof) if self.accepted and len(facts) > 1:
                admission.verify("the receiver", proof, "receiver", *facts)
                self.admitted = True
            case Refused():
                raise message.error
            case _:
                raise unexpected(message)
