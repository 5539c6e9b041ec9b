"""A volunteer that trains nothing: it takes a turn, fetches the weights and sends them back, until the job is done."""

import json
import os
import sys

from trainkit.federated.client.connection import Client
from trainkit.web.framing import pack, unpack

with Client(sys.argv[1]) as client:
    job, asking = ("jobs", client.job), {"volunteer": str(os.getpid()), "patience": 10}
    while (turn := client.json("POST", *job, "turns", json=asking))["status"] == "running":
        if "ticket" in turn:
            _, weights = unpack(client.request("GET", *job, "weights").content)
            headers = {"x-ticket": json.dumps(turn["ticket"]), "x-sig": turn["sig"]}
            client.json("POST", *job, "submit", headers=headers, content=pack({"round": turn["round"]}, weights))
