"""A Ray cluster of two CPUs that uses only the loopback address."""

import pytest

ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite the name, this makes Ray use the loopback address on every system.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


@pytest.fixture(scope="session")
def ray():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in ENVIRONMENT.items():
            patch.setenv(name, value)
        import ray  # It reads the environment on import.

        assert ray.util.get_node_ip_address() == "127.0.0.1"
        # Even with the dashboard and statistics off, that process queries cloud metadata services.
        patch.setattr("ray._private.node.Node.start_api_server", lambda *_, **__: None)
        try:
            ray.init(
                address="local",
                num_cpus=2,
                num_gpus=0,
                resources={"TPU": 0},  # A TPU's type would be looked up in the same way.
                include_dashboard=False,
                object_store_memory=200 << 20,
                _node_ip_address="127.0.0.1",
            )
            yield ray
        finally:
            ray.shutdown()
