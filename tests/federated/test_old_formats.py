from types import SimpleNamespace

from trainkit.config.load import load_config
from trainkit.federated.old_formats import stored_config_sha256


def test_a_first_release_job_matches_its_config_though_its_hash_has_the_default_deadline(job_config):
    config = load_config(job_config)

    def matches(*overrides):
        run = SimpleNamespace(manifest={"job": {"config_sha256": load_config(job_config, overrides).sha256}})
        return stored_config_sha256(run, config) == config.sha256

    assert matches()
    assert matches("federated.deadline=180")
    assert not matches("federated.deadline=30")
