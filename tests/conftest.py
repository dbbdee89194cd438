"""Every test runs against a loopback mock of the Hub and a fresh cache, whatever the machine has set."""

import atexit
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings
from mock_hub import MockHub

# huggingface_hub reads these when it is imported, so they come before any import of it.
HUB = MockHub()
HOME = tempfile.mkdtemp(prefix="postnorm-tests-")
atexit.register(shutil.rmtree, HOME, ignore_errors=True)
for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_"))]:
    del os.environ[name]
os.environ.update(
    HF_ENDPOINT=HUB.url,
    HF_HOME=HOME,
    HF_TOKEN="hf_mock_token",
    HF_HUB_DISABLE_XET="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    NO_PROXY="127.0.0.1",
)

if not Path("/dev/nvidiactl").exists():  # Triton reads this when it is imported, and then runs its kernels on a CPU
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def disable_parquet_export(monkeypatch):
    monkeypatch.setattr("datasets.config.USE_PARQUET_EXPORT", False)


@pytest.fixture
def hub():
    return HUB


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A small finished model that has learnt to write short words in capitals."""
    from helpers import QUICK, make_capital_pairs

    from postnorm import train

    directory = tmp_path_factory.mktemp("trained") / "model"
    return train(
        make_capital_pairs(600), directory, **(QUICK | {"max_steps": 400, "eval_steps": 200, "dropout": 0})
    ).output_dir


@pytest.fixture
def command(capsys):
    """Run `postnorm ...` in this process. Returns the exit code, stdout and stderr."""
    from postnorm.scripts import main

    def run_command(*words):
        capsys.readouterr()
        code = main([str(word) for word in words])
        return code, *capsys.readouterr()

    return run_command
