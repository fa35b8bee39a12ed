import pytest

from support import served


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    base = tmp_path_factory.mktemp("comfyui")
    (base / "elsewhere").mkdir()
    (base / "paths.yaml").write_text(f"mine:\n  diffusion_models: {base / 'elsewhere'}\n")
    with served.start(base, flags=["--extra-model-paths-config", str(base / "paths.yaml")]) as running:
        yield running
