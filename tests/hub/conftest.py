import pytest

from support.hub_models import MINILM, require_on_hub


@pytest.fixture(scope="package", autouse=True)
def _libraries():
    pytest.importorskip("sentence_transformers")
    require_on_hub(MINILM)


@pytest.fixture(scope="package")
def own_cache(tmp_path_factory):
    """Variables that give exports a cache of their own. The brokers stay where they were unpacked."""
    from inferfleet.cli.up.brokers import find_broker
    from inferfleet.runtime.storage.folders import user_cache

    find_broker("nats-server"), find_broker("redis-server")
    (cache := tmp_path_factory.mktemp("cache") / "inferfleet").mkdir()
    (cache / "brokers").symlink_to(user_cache() / "brokers")
    return {"XDG_CACHE_HOME": str(cache.parent)}
