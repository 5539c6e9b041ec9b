"""`ray start --block`, for trying several nodes on one machine. It takes the same options.

The node listens on 127.0.0.1 alone, and contacts nothing else. `ray start` has no option for either: it replaces
127.0.0.1 with the machine's outer address, and its head asks the clouds' metadata servers even with usage reports off.
"""

import os
import sys

from ray._private import node, ray_constants, services
from ray.scripts import scripts

ray_constants.ENABLE_RAY_CLUSTER = True  # on macOS and Windows too
services.get_node_ip_address = lambda address=None: "127.0.0.1"
for server in ("start_api_server", "start_ray_client_server"):  # the first has the dashboard and the usage reports
    setattr(node.Node, server, lambda *_, **__: None)
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # the processes that it starts then take 127.0.0.1 too

free_ports = ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
sys.argv[1:1] = ["start", "--block", "--disable-usage-stats", "--node-ip-address=127.0.0.1", *free_ports]
scripts.main()  # type: ignore[no-untyped-call]
