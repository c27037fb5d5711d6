"""A UDP member that echoes, and a client that keeps a window of datagrams in flight."""

import socket
import struct
import sys
import time
from ipaddress import IPv4Network

# The client owns all these addresses, and each new flow comes from another.
CLIENTS = IPv4Network("10.10.0.0/17")
WINDOW = 64
PAYLOAD = b"x" * 64
# Python before 3.12 has no name for it.
IP_PKTINFO = 8


def echo(address: str, port: int) -> None:
    with socket.socket(type=socket.SOCK_DGRAM) as member:
        member.bind((address, port))
        while True:
            member.sendto(*member.recvfrom(len(PAYLOAD)))


def exchange(address: str, port: int, datagrams: int, flows: int) -> float:
    """The seconds until every datagram has come back. It fails if one is lost or altered."""
    first = int(CLIENTS[1])
    sources = [[(socket.IPPROTO_IP, IP_PKTINFO, struct.pack("!III", 0, first + n, 0))] for n in range(flows)]
    with socket.socket(type=socket.SOCK_DGRAM) as client:
        # Python's own timeout would cost a system call for each datagram.
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 5, 0))
        began = time.perf_counter()
        for n in range(datagrams + WINDOW):
            if n >= WINDOW and client.recv(2 * len(PAYLOAD)) != PAYLOAD:
                raise RuntimeError("a datagram came back altered")
            if n < datagrams:
                client.sendmsg([PAYLOAD], sources[n % flows], 0, (address, port))
        return time.perf_counter() - began


if __name__ == "__main__":
    echo(sys.argv[1], int(sys.argv[2]))
