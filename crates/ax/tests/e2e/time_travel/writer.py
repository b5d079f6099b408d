"""Changes files in seeded ways, and prints the `seq` and the checksums of each snapshot that it asks for."""

import json
import mmap
import os
import random
import subprocess
import time
import urllib.request

SIZE = 3 * mmap.PAGESIZE
rng, maps = random.Random(7), []
for name in "abc":
    with open(name, "ab") as file:
        file.truncate(SIZE)
for _ in range(25):
    for _ in range(rng.randrange(1, 4)):
        name, other, offset, byte = *rng.sample("abc", 2), rng.randrange(SIZE), rng.randrange(256)
        action = rng.choice(["map", "unmap", "store", "store", "store", "store", "write", "swap"]) if maps else "map"
        if action in ("map", "write"):
            with open(name, "r+b") as file:
                if action == "map":
                    maps.append(mmap.mmap(file.fileno(), SIZE))
                else:
                    os.pwrite(file.fileno(), bytes([byte]), offset)
        elif action == "store":
            # Reading first maps the page without a write fault.
            rng.choice(maps)[offset] ^= byte | 1
        elif action == "unmap":
            maps.pop(rng.randrange(len(maps))).close()
        else:
            for source, target in (name, "spare"), (other, name), ("spare", other):
                os.rename(source, target)
    # A file that has only just changed is read again anyway.
    time.sleep(0.04)
    url = os.environ["AX_METADATA_URL"] + "/metadata/v1alpha1/ax/snapshot"
    seq = json.load(urllib.request.urlopen(url, b""))["seq"]
    print(json.dumps([seq, subprocess.check_output(["cksum", "a", "b", "c"], text=True).strip()]))
