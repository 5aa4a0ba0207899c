"""All that a router does: send one request through a prefill engine and then a decode engine.

python examples/route_request.py http://127.0.0.1:8100 http://127.0.0.1:8200 "Paris is"
"""

import json
import sys
import urllib.request
from typing import Any


def complete(engine: str, **body: Any) -> Any:
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{engine}/v1/completions", json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request) as response:
        return json.load(response)


if len(sys.argv) != 4:
    sys.exit(__doc__)
prefill, decode, prompt = sys.argv[1:]
first = complete(
    prefill, prompt=prompt, max_tokens=1, kv_transfer_params={"do_remote_decode": True}
)
if not first["kv_transfer_params"]:
    sys.exit("the first engine offered no cache: give the kv_producer's URL first")
answer = complete(
    decode, prompt=prompt, temperature=0, kv_transfer_params=first["kv_transfer_params"]
)
print(answer["choices"][0]["text"])
print(answer["kv_transfer_params"]["bytes_transferred"], "bytes transferred")
