"""`python -m tests.stacks.loopback COMMAND` runs it in a network that has only loopback.

It is for stacks that listen on every address. It needs `unshare -rn`: on Linux, unprivileged user
namespaces.
"""

import fcntl
import os
import socket
import struct
import sys

_INSIDE = "--inside"

if __name__ == "__main__":
    if sys.argv[1] != _INSIDE:
        os.execvp("unshare", ["unshare", "-rn", sys.executable, __file__, _INSIDE, *sys.argv[1:]])
    with socket.socket() as handle:  # what `ip link set lo up` does: SIOCSIFFLAGS, IFF_UP
        fcntl.ioctl(handle, 0x8914, struct.pack("16sH22x", b"lo", 1))
    os.execvp(sys.argv[2], sys.argv[2:])
