"""A checkpoint in S3, against a plain upload and download of the same bytes, in one run.

python tests/buckets/isolated.py python benchmarks/buckets.py
"""

import argparse
import concurrent.futures
import sys
from pathlib import Path

import numpy as np
from checkpoints import MIB, random_arrays, report, seconds

import statevar as sv

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.buckets.server import serving


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=1024)
    arrays = random_arrays(parser.parse_args().mib // 32, 8 * MIB)
    state = {name: sv.TrainVar(array) for name, array in arrays.items()}
    with serving() as server, concurrent.futures.ThreadPoolExecutor(8) as pool:
        client = server.client
        client.create_bucket(Bucket="bench")

        def upload(name):
            client.put_object(Bucket="bench", Key=name, Body=np.asarray(arrays[name]).tobytes())

        def download(name):
            return client.get_object(Bucket="bench", Key=name)["Body"].read()

        plain = [
            seconds(lambda move=move: list(pool.map(move, arrays))) for move in (upload, download)
        ]
        ours = [
            seconds(lambda use=use: use("s3://bench/c", state)) for use in (sv.save, sv.restore)
        ]
    detail = "{:.1f} s + {:.1f} s against {:.1f} s + {:.1f} s".format(*ours, *plain)
    return int(
        not report("save + restore / upload + download", sum(ours) / sum(plain), 1.5, detail)
    )


if __name__ == "__main__":
    sys.exit(main())
