"""Which user owns the other end of a loopback connection.

Linux tells, through the netlink interface that `ss` uses: see sock_diag(7). /proc/net/tcp has the same facts, but
reading it walks the kernel's whole table, which takes about 15 ms. Asking about one socket takes 0.02 ms.
"""

import functools
import os
import socket
import struct
import sys

from trainkit.base.console import say

Endpoint = tuple[str, int]  # a host and a port

_ROOT = 0
_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_TCP_LISTEN = 10
_ANY = 0xFFFFFFFF

_HEADER = struct.Struct("=IHH8x")  # nlmsghdr: length, type, flags
_QUERY = struct.Struct("=BB2xI")  # the start of inet_diag_req_v2: family, protocol, states
_SOCKET_ID = struct.Struct("!HH16s16s4xII")  # inet_diag_sockid: both ports, both hosts, a cookie in two halves
_ANSWER = struct.Struct("=xB62xII")  # inet_diag_msg: state, uid, inode


def is_own_user(client: Endpoint, server: Endpoint) -> bool:
    """Whether the client is a process of this user, or of root. On a system that cannot tell, every client is."""
    if sys.platform != "linux" or not kernel_tells():
        return True
    return user_of(client, server) in (os.geteuid(), _ROOT)


def user_of(client: Endpoint, server: Endpoint) -> int | None:
    """The uid of the client's socket, or None if no process on this machine holds it."""
    if sys.platform != "linux":
        return None
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(_request(client, server))
            answer = kernel.recv(4096, socket.MSG_DONTWAIT)
    except OSError:
        return None
    _, kind, _ = _HEADER.unpack_from(answer)
    if kind != _SOCK_DIAG_BY_FAMILY:
        return None
    state, uid, inode = _ANSWER.unpack_from(answer, _HEADER.size)
    # A socket that its process has closed has no inode, and is reported as root's. For a connection that is gone, the
    # kernel answers with whatever listens on the client's port.
    return uid if inode and state != _TCP_LISTEN else None


def _request(client: Endpoint, server: Endpoint) -> bytes:
    family = socket.AF_INET6 if ":" in client[0] else socket.AF_INET
    hosts = [socket.inet_pton(family, host) for host, _ in (client, server)]
    body = _QUERY.pack(family, socket.IPPROTO_TCP, _ANY) + _SOCKET_ID.pack(client[1], server[1], *hosts, _ANY, _ANY)
    return _HEADER.pack(_HEADER.size + len(body), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST) + body


@functools.cache
def kernel_tells() -> bool:
    """Tried once, on a connection of our own, since sandboxes that imitate Linux may lack the interface."""
    if sys.platform != "linux":
        return False
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()) as client:
        tells = user_of(client.getsockname(), listener.getsockname()) == os.geteuid()
    if not tells:
        say("note   This system does not tell who opened a connection, so every account on it may use this server.")
    return tells
