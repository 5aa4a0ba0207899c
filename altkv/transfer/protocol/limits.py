"""Bounds on what a peer or a client can make a rank hold. Each is well above real use."""

MAX_MESSAGE_BYTES = 1 << 22
MAX_STRANGER_BYTES = 1 << 13  # in a message from a peer that has not been admitted
MAX_UNSENT_BYTES = 1 << 24  # waiting for one peer to read them
MAX_NAME = 256  # characters in a ticket or a digest
MAX_REASON = 2000  # characters
MAX_CONNECTIONS = 4096
MAX_REQUESTS = 16384  # that wait at one rank
MAX_REQUEST_BLOCKS = 1 << 20
MAX_CHUNKS = 64  # that one receiver rank has asked of one sender rank
MAX_BUNDLED = 64  # sections of state in one chunk
MAX_RENEWALS = 1024  # tickets in one message
REMEMBERED_TICKETS = 1 << 20  # a sender knows at least this many of the latest to have been used
