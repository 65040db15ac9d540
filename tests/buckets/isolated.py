"""Run a command in a network that has loopback only, with dummy credentials for S3.

python tests/buckets/isolated.py python -m pytest tests/buckets
"""

import fcntl
import os
import socket
import struct
import sys

_SET_FLAGS, _UP = 0x8914, 0x1

if sys.argv[1] != "--inside":
    os.execvp("unshare", ["unshare", "-rn", sys.executable, __file__, "--inside", *sys.argv[1:]])

with socket.socket() as handle:
    fcntl.ioctl(handle, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
kept = {
    k: v for k, v in os.environ.items() if not k.startswith("AWS_") and "proxy" not in k.lower()
}
dummies = {
    "STATEVAR_ISOLATED": "1",
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}
os.execvpe(sys.argv[2], sys.argv[2:], kept | dummies)
