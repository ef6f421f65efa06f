"""Runs `einfuse tune` on a Ray cluster of two nodes on loopback, and kills one of them midway.

Nothing may reach beyond this machine. Ray looks up its own address, asks a cloud's metadata service about accelerators,
and asks it again from its API server even when usage statistics and the dashboard are off; all three are prevented.
"""

import os
import sys
import tempfile
from unittest import mock

os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}


def main(model, records):
    from ray._private.accelerators import get_all_accelerator_resource_names
    from ray._private.node import Node
    from ray.cluster_utils import Cluster

    import einfuse
    from einfuse._cli.main import main as command
    from einfuse._search import cluster as remote

    options = {"node_ip_address": "127.0.0.1", "num_gpus": 0, "include_dashboard": False, "no_monitor": True}
    options["resources"] = dict.fromkeys(get_all_accelerator_resource_names() - {"GPU"}, 0)
    try_all, rounds = remote.Cluster.try_all, []

    def counted_try_all(self, *arguments, **named):
        rounds.append(len(self._widths))
        return try_all(self, *arguments, **named)

    def get_after_killing(future, **named):
        if len(rounds) == 2 and nodes.worker_nodes:
            nodes.remove_node(victim, allow_graceful=False)
        return get(future, **named)

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(Node, "start_api_server"):
        os.environ["RAY_TMPDIR"] = folder
        nodes, get = Cluster(), remote.ray.get
        try:
            nodes.add_node(**options)
            victim = nodes.add_node(**options)
            try:
                einfuse.tune(model, 1, records, target="cpu:apple-m1", threads=1, cluster=nodes.address)
            except einfuse.Error as error:
                print(error, file=sys.stderr)
            with (
                mock.patch.object(remote.Cluster, "try_all", counted_try_all),
                mock.patch.object(remote.ray, "get", get_after_killing),
                mock.patch("einfuse._search.tuner._FEWEST_ROUNDS", 3),
            ):
                command(
                    [
                        "tune",
                        model,
                        "--seconds=1",
                        "--threads=1",
                        "--json",
                        "--records",
                        records,
                        "--cluster",
                        nodes.address,
                    ]
                )
        finally:
            print(f"nodes in each round: {rounds[:3]}", file=sys.stderr)
            nodes.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
